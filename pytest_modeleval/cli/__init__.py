"""The `modeleval` command: `init`, `report` and `clear-cache`."""
