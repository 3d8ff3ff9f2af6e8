"""Python imports this in every process that a test launches.

Full garbage collections, which the libraries' imports set off, are a fifth of such a short life. Young objects are
collected as usual, and `gc.collect()` still collects all.
"""

import gc

gc.set_threshold(*gc.get_threshold()[:2], 1_000_000)
