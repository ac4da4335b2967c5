"""Internal: spread an update over processes. Only this package calls collectives."""
