"""dstrainer's own checkpoint format, which docs/checkpoint-format.md defines."""
