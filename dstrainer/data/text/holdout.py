"""Divide a data set's rows between training and validation, in one pass and in the same way on every run."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import count

from dstrainer.data.text.records import Passage, Record, split_document
from dstrainer.utils.seeding import derive_seed


@dataclass(frozen=True)
class Holdout:
    """One side of the division that --task.val_fraction asks for."""

    fraction: float
    is_validation: bool

    def choices(self) -> Iterator[bool]:
        """For each row in turn, whether it is on this side.

        One row of every stretch of 1 / fraction is held out, so that the share is exact and sorted data is covered
        evenly. Which one is random, since rows may repeat a pattern.
        """
        stretch = 1 / Fraction(str(self.fraction))
        for number in count():
            length = math.ceil((number + 1) * stretch) - math.ceil(number * stretch)
            held_out = derive_seed(0, "holdout", number) % length
            for place in range(length):
                yield (place == held_out) == self.is_validation


def chosen_rows(records: Iterable[Record], choices: Iterator[bool]) -> Iterator[Record]:
    """The records of the rows that `choices` keeps. A long row's passages stay together."""
    is_kept = False
    for record in records:
        if not isinstance(record.content, Passage) or record.content.first:
            is_kept = next(choices)
        if is_kept:
            yield record


def chosen_passages(records: Iterable[Record], choices: Iterator[bool], max_chars: int) -> Iterator[Record]:
    """For a file that is one document: it is divided in passages of up to `max_chars`."""
    for record in records:
        whole = record.content
        assert isinstance(whole, Passage)
        for piece in split_document(record.path, [(record.line, whole.text)], max_chars):
            passage = piece.content
            assert isinstance(passage, Passage)
            if next(choices):
                passage = replace(passage, first=passage.first and whole.first, last=passage.last and whole.last)
                yield piece._replace(content=passage)
