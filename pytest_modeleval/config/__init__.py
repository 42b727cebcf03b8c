"""Options, candidates and opt-ins: the validated configuration of a run, independent of pytest."""
