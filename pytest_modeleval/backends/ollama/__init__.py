"""The `ollama` backend, which uses Ollama's native API on a managed or an external server."""
