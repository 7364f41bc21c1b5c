"""Runs: the recipe, the run folder, the pipeline from data to report, plans and ablations."""
