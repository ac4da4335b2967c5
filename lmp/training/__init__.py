"""Internal: from settings to a finished run."""
