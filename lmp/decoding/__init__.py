"""Internal: choosing the tokens that a model generates, by sampling or by beam search."""
