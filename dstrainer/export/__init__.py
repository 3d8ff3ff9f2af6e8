"""Turn any source into a loadable model, or into DeepSpeed's universal format."""
