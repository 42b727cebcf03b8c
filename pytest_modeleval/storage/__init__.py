"""Everything that a run stores on disk: run directories, results CSVs, baselines and the response cache."""
