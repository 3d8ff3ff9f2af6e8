"""Cut a stream of tokenised rows into the samples that training sees."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from dstrainer.data.text.records import Tokens

_NOTHING = Tokens(np.empty(0, dtype=np.int64), np.empty(0, dtype=bool))


@dataclass
class Tally:
    """What became of the rows. It is cached with the samples, so that every run gives the same warnings."""

    rows: int = 0
    truncated_rows: int = 0
    dropped_rows: int = 0
    dropped_blocks: int = 0


def _joined(first: Tokens, second: Tokens) -> Tokens:
    return Tokens(np.concatenate([first.ids, second.ids]), np.concatenate([first.trained, second.trained]))


def _cut(tokens: Tokens, start: int, stop: int | None = None) -> Tokens:
    return Tokens(tokens.ids[start:stop], tokens.trained[start:stop])


def _has_loss(sample: Tokens) -> bool:
    # Nothing predicts a sample's first token.
    return bool(sample.trained[1:].any())


def one_sample_a_row(stream: Iterable[Tokens], seq_len: int, tally: Tally) -> Iterator[Tokens]:
    row = _NOTHING
    for tokens in stream:
        if len(row.ids) <= seq_len:
            row = _joined(row, tokens)
        if not tokens.last:
            continue
        tally.rows += 1
        tally.truncated_rows += len(row.ids) > seq_len
        sample, row = _cut(row, 0, seq_len), _NOTHING
        if _has_loss(sample):
            yield sample
        else:
            tally.dropped_rows += 1


def packed_samples(stream: Iterable[Tokens], seq_len: int, tally: Tally) -> Iterator[Tokens]:
    for block in _blocks(stream, seq_len, tally):
        if _has_loss(block):
            yield block
        else:
            tally.dropped_blocks += 1


def _blocks(stream: Iterable[Tokens], seq_len: int, tally: Tally) -> Iterator[Tokens]:
    rest = _NOTHING
    for tokens in stream:
        tally.rows += tokens.last
        if not tokens.trained.any():
            tally.dropped_rows += tokens.last
            continue
        rest = _joined(rest, tokens)
        while len(rest.ids) >= seq_len:
            yield _cut(rest, 0, seq_len)
            rest = _cut(rest, seq_len)
    if len(rest.ids):
        yield rest
