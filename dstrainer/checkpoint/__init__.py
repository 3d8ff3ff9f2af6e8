"""Checkpoints: our format and those of others, where they are stored, and how they are saved and loaded."""
