"""Where text comes from. The command line imports this, so it does not import torch."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class TextSource:
    """One of several text data sets.

    Args:
        path: A file, a folder, a glob, or a data set's name on the Hugging Face hub.
        split: The split of a folder or hub data set; by default its training split, or for val_data its validation one.
        subset: Its subset (the hub's "config"), if it has several.
        weight: Its share of the samples, relative to the others'. Without weights, each has the share of its size.
    """

    path: str
    split: str | None = None
    subset: str | None = None
    weight: float | None = None
