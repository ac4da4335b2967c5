"""Internal: from what the user gives to the typed settings of one task and one model."""
