"""Internal: files become documents, then cached tokens, then examples in a seeded order."""
