"""Rows as data sets publish them, converted to the layouts of `row_formats`."""
