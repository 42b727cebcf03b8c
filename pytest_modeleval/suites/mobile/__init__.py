"""The Mobile Device Benchmark Set, following the protocol that Artificial Analysis published."""
