"""What all families of video models share. `families` chooses one, and each has a folder of its own."""
