"""Pure functions over results: confidence intervals, significance tests, verdicts, rankings and recommendations."""
