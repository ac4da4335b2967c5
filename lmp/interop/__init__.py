"""Internal: stored models, in our own format and in those of other tools."""
