"""Sample order, batches and the readers of training data. docs/architecture.md says where a new format goes."""
