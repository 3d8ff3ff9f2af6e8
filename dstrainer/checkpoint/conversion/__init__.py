"""Translate between the tensors that a transformers model has in memory and those in its files."""
