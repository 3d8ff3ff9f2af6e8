"""Which files a folder or a data set on the hub stands for."""
