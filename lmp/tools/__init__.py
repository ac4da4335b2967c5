"""Internal: the commands that check, sweep and clean runs."""
