"""Read a DeepSpeed JSON file, check it, and merge it with the run's options."""
