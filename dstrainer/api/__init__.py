"""What a user implements: a Task, and Callbacks."""
