"""Modules that run in a worker process, because they call third-party code with input that a model chose."""
