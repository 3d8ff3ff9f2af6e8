"""Load and adapt networks. Each video model family has a folder."""
