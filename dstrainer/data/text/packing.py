"""Cut a stream of tokenised rows into the samples that training sees."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from dstrainer.data.text.records import Tokens

_EMPTY = Tokens(np.empty(0, dtype=np.int64), np.empty(0, dtype=bool))


@dataclass
class RowStats:
    """What became of the rows. It is cached with the samples, so that every run gives the same warnings."""

    rows: int = 0
    truncated_rows: int = 0
    dropped_rows: int = 0
    dropped_blocks: int = 0


def _concat(first: Tokens, second: Tokens) -> Tokens:
    return Tokens(np.concatenate([first.ids, second.ids]), np.concatenate([first.trained, second.trained]))


def _slice(tokens: Tokens, start: int, stop: int | None = None) -> Tokens:
    return Tokens(tokens.ids[start:stop], tokens.trained[start:stop])


def _has_loss(sample: Tokens) -> bool:
    # Nothing predicts a sample's first token.
    return bool(sample.trained[1:].any())


def unpacked_samples(stream: Iterable[Tokens], seq_len: int, stats: RowStats) -> Iterator[Tokens]:
    """Yield one sample for each row, truncated to `seq_len`."""
    row = _EMPTY
    for tokens in stream:
        # A long document comes in parts. Those beyond `seq_len` need not be kept.
        if len(row.ids) <= seq_len:
            row = _concat(row, tokens)
        if not tokens.last:
            continue
        stats.rows += 1
        if len(row.ids) > seq_len:
            stats.truncated_rows += 1
        sample = _slice(row, 0, seq_len)
        row = _EMPTY
        if _has_loss(sample):
            yield sample
        else:
            stats.dropped_rows += 1


def packed_samples(stream: Iterable[Tokens], seq_len: int, stats: RowStats) -> Iterator[Tokens]:
    """Yield the rows joined end to end and cut into blocks of `seq_len`. The last block may be shorter."""
    for block in _blocks(stream, seq_len, stats):
        if _has_loss(block):
            yield block
        else:
            stats.dropped_blocks += 1


def _blocks(stream: Iterable[Tokens], seq_len: int, stats: RowStats) -> Iterator[Tokens]:
    rest = _EMPTY
    for tokens in stream:
        if tokens.last:
            stats.rows += 1
        if not tokens.trained.any():
            if tokens.last:
                stats.dropped_rows += 1
            continue
        rest = _concat(rest, tokens)
        while len(rest.ids) >= seq_len:
            yield _slice(rest, 0, seq_len)
            rest = _slice(rest, seq_len)
    if len(rest.ids):
        yield rest
