"""Text data as earlier releases read it, so that their runs resume as they began."""
