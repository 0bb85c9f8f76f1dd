"""Training a language model: each objective adds named terms to one pass's loss."""
