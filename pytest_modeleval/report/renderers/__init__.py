"""Render a summary in each output format. Every renderer escapes all text that it receives."""
