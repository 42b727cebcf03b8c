"""The plugin itself loads through its entry point; this adds only what its own tests need."""

pytest_plugins = ["pytester"]
