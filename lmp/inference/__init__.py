"""Internal: scoring and generating with a model."""
