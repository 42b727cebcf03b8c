"""Resolve a candidate's `source` to a GGUF file, and estimate how much memory its slots need."""
