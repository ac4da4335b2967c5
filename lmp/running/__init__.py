"""Internal: turn a request into a finished run. Start at run.py."""
