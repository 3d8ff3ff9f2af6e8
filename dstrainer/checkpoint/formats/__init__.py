"""Readers of each stored format, all behind Source."""
