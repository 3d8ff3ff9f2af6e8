"""Readers for the checkpoints that DeepSpeed itself writes. None of them imports it."""
