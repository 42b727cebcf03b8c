"""Build the sections of a summary from results. `report.summary` sets their order."""
