"""Turn chats into samples with the model's chat template. Start at `encoder.py`."""
