"""Each module has `run(settings)`, which prints its tables."""
