"""Internal: the experiment folder, its checkpoints and its records."""
