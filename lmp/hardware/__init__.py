"""Internal: what this machine has, and how to use it well."""
