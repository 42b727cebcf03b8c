"""Accuracy, latency and memory of small language models, one pytest test per cell."""
