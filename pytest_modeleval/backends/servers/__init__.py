"""Install, start and control Ollama and llama-server. Both the backends and the weights conversion use this package."""
