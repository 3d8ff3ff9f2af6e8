"""Write a checkpoint in the background, and copy it to the mirror."""
