"""Internal: commands that look after stored runs."""
