"""Backends for external servers that are reached only through OpenAI's or Anthropic's API."""
