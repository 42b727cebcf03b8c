"""Integration with pytest-xdist: the controller plugin, its scheduler and the worker count of `-n auto`."""
