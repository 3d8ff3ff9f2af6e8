"""Readers for the checkpoints of stock DeepSpeed. None of them imports it."""
