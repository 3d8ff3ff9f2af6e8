"""Fragments of parameters, and the keys that name them."""
