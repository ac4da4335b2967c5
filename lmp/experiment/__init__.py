"""Internal: manage the experiment folder, its checkpoints and its metrics."""
