"""Support for --modeleval-qa-config: one model and one Chinese QA dataset, described by a config.toml."""
