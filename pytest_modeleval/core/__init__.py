"""The lowest layer: records, errors, and helpers for files, text and validation that every other package uses."""
