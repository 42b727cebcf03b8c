"""Self-contained benchmark suites. Callers pass a `Suite` down, so that no lower layer names one."""

# Lazy, because a suite's worker processes import this package and need none of the report code.
lazy from pytest_modeleval.suites.base import Suite

__all__ = ["Suite"]
