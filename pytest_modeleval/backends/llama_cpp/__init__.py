"""The `llama.cpp` backend, which uses llama-server's chat API on a managed or an external server."""
