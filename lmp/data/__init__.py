"""Internal: turn files into documents, then cached tokens, then examples in a seeded order."""
