"""Internal: this package chooses the tokens that a model generates, by sampling or beam search."""
