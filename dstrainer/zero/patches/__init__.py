"""Where dstrainer replaces or wraps DeepSpeed's own methods."""
