"""The networks of the Motion task."""
