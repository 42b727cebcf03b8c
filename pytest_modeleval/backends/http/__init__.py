"""The HTTP transport of all backends: client, deadlines, error classification, retries and rate limits."""
