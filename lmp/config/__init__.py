"""Internal: the settings, where they come from, and which may change during a run."""
