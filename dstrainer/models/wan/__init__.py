"""The Wan video model: its encoders, and variants of its transformer."""
