"""Internal: turn the user's overrides into the typed settings of one task and one model."""
