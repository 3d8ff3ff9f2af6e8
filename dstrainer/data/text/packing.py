"""Turn a stream of tokenised rows into the samples that training sees."""

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from dstrainer.data.text.records import Chat, Passage, TokenizedRecord, Tokens

# The values of --task.packing, and "none" for --task.pack false.
Packing = Literal["auto", "whole", "cut", "none"]

_EMPTY = Tokens(np.empty(0, dtype=np.int64), np.empty(0, dtype=bool))
# Whole rows are packed a window at a time, which bounds the memory.
_WINDOW_BLOCKS = 256
_WINDOW_ROWS = 16_384


@dataclass
class RowStats:
    """What became of the rows. It is cached with the samples, so that every run gives the same warnings."""

    rows: int = 0
    truncated_rows: int = 0
    dropped_rows: int = 0
    dropped_blocks: int = 0
    # Rows that go on in another sample. Plain text under `cut` is not counted.
    cut_rows: int = 0
    # The rows that are chats, and those of them that became several sequences.
    chats: int = 0
    split_chats: int = 0
    # Rows that were packed by `whole`, and the samples that hold more than one.
    whole_rows: int = 0
    joined_samples: int = 0
    ignored_keys: list[str] = field(default_factory=list)


class _Packer(Protocol):
    def add(self, record: TokenizedRecord) -> Iterator[Tokens]: ...

    def finish(self) -> Iterator[Tokens]: ...


def make_samples(
    records: Iterable[TokenizedRecord], packing: Packing, seq_len: int, stats: RowStats, *, may_join: bool
) -> Iterator[Tokens]:
    """Yield the samples. Without `may_join`, `whole` gives each row a sample of its own."""
    packers: dict[str, _Packer] = {
        "none": _Unpacked(seq_len, stats),
        "cut": _Cut(seq_len, stats),
        "whole": _Whole(seq_len, stats, may_join=may_join),
    }
    for record in records:
        stats.rows += record.last
        stats.chats += record.kind is Chat
        stats.split_chats += len(record.sequences) > 1
        name = packing
        if packing == "auto":
            name = "cut" if record.kind is Passage else "whole"
        yield from packers[name].add(record)
    for packer in packers.values():
        yield from packer.finish()


def _concat(*parts: Tokens) -> Tokens:
    return Tokens(np.concatenate([part.ids for part in parts]), np.concatenate([part.trained for part in parts]))


def _slice(tokens: Tokens, start: int, stop: int | None = None) -> Tokens:
    return Tokens(tokens.ids[start:stop], tokens.trained[start:stop])


def _has_loss(sample: Tokens) -> bool:
    # Nothing predicts a sample's first token.
    return bool(sample.trained[1:].any())


def _truncate(sequences: list[Tokens], seq_len: int, stats: RowStats) -> list[Tokens]:
    """The first `seq_len` tokens of each of a row's sequences, where they have something to learn."""
    stats.truncated_rows += any(len(sequence.ids) > seq_len for sequence in sequences)
    heads = [_slice(sequence, 0, seq_len) for sequence in sequences]
    kept = list(filter(_has_loss, heads))
    stats.dropped_rows += not kept
    return kept


@dataclass
class _Unpacked:
    """Each sequence is a sample, truncated to `seq_len`."""

    seq_len: int
    stats: RowStats
    _document: Tokens = _EMPTY

    def add(self, record: TokenizedRecord) -> Iterator[Tokens]:
        if record.kind is not Passage:
            yield from _truncate(record.sequences, self.seq_len, self.stats)
            return
        # Passages beyond `seq_len` need not be kept.
        if len(self._document.ids) <= self.seq_len:
            self._document = _concat(self._document, *record.sequences)
        if record.last:
            yield from _truncate([self._document], self.seq_len, self.stats)
            self._document = _EMPTY

    def finish(self) -> Iterator[Tokens]:
        return iter(())


@dataclass
class _Cut:
    """Rows are joined end to end and cut into blocks of `seq_len`. The last block may be shorter."""

    seq_len: int
    stats: RowStats
    _rest: Tokens = _EMPTY

    def add(self, record: TokenizedRecord) -> Iterator[Tokens]:
        sequences = [sequence for sequence in record.sequences if sequence.trained.any()]
        if not sequences:
            self.stats.dropped_rows += record.last
            return
        self._rest = _concat(self._rest, *sequences)
        if record.kind is not Passage and len(self._rest.ids) > self.seq_len:
            self.stats.cut_rows += 1
        while len(self._rest.ids) >= self.seq_len:
            yield from self._take_block()

    def finish(self) -> Iterator[Tokens]:
        if len(self._rest.ids):
            yield from self._take_block()

    def _take_block(self) -> Iterator[Tokens]:
        block = _slice(self._rest, 0, self.seq_len)
        self._rest = _slice(self._rest, self.seq_len)
        if _has_loss(block):
            yield block
        else:
            self.stats.dropped_blocks += 1


class _Whole:
    """Blocks are filled with whole sequences, which the model keeps apart."""

    def __init__(self, seq_len: int, stats: RowStats, *, may_join: bool) -> None:
        self._seq_len = seq_len
        self._stats = stats
        self._may_join = may_join
        self._window: list[Tokens] = []
        self._window_tokens = 0
        self._document = _EMPTY
        self._document_is_cut = False

    def add(self, record: TokenizedRecord) -> Iterator[Tokens]:
        self._stats.whole_rows += record.last
        if _is_document(record):
            sequences = self._pieces_of_document(record)
        else:
            sequences = _truncate(record.sequences, self._seq_len, self._stats)
        return self._admit(sequences)

    def finish(self) -> Iterator[Tokens]:
        yield from self._admit(self._end_document())
        yield from map(self._join, _best_fit(self._window, self._seq_len))

    def _pieces_of_document(self, record: TokenizedRecord) -> list[Tokens]:
        """A long document is cut, and not truncated, since no part of it depends on a prompt."""
        # The previous document's last passage may have been held out for validation.
        pieces = self._end_document() if record.first else []
        self._document = _concat(self._document, *record.sequences)
        while len(self._document.ids) > self._seq_len:
            pieces.append(_slice(self._document, 0, self._seq_len))
            self._document = _slice(self._document, self._seq_len)
            self._document_is_cut = True
        if record.last:
            self._stats.dropped_rows += not (self._document_is_cut or _has_loss(self._document))
            pieces += self._end_document()
        return pieces

    def _end_document(self) -> list[Tokens]:
        rest = self._document
        self._stats.cut_rows += self._document_is_cut
        self._document = _EMPTY
        self._document_is_cut = False
        return [rest] if _has_loss(rest) else []

    def _admit(self, sequences: list[Tokens]) -> Iterator[Tokens]:
        if not self._may_join:
            yield from sequences
            return
        self._window += sequences
        self._window_tokens += sum(len(sequence.ids) for sequence in sequences)
        if self._window_tokens < _WINDOW_BLOCKS * self._seq_len and len(self._window) < _WINDOW_ROWS:
            return
        *blocks, last_block = _best_fit(self._window, self._seq_len)
        if not blocks:
            return
        # The block that was opened last may be nearly empty, so its rows wait for more.
        self._window = last_block
        self._window_tokens = sum(len(sequence.ids) for sequence in last_block)
        yield from map(self._join, blocks)

    def _join(self, sequences: list[Tokens]) -> Tokens:
        block = _concat(*sequences)
        starts = np.cumsum([len(sequence.ids) for sequence in sequences])[:-1]
        # The token before a row's first is another row's.
        block.trained[starts] = False
        self._stats.joined_samples += len(sequences) > 1
        return Tokens(block.ids, block.trained, tuple(starts.tolist()))


def _is_document(record: TokenizedRecord) -> bool:
    """Whether it is plain text, or ids that all carry loss."""
    return record.kind is Passage or (record.kind is Tokens and bool(record.sequences[0].trained[1:].all()))


def _best_fit(sequences: list[Tokens], seq_len: int) -> list[list[Tokens]]:
    """Best-fit decreasing: the longest sequence first, each into the fullest block that has room for it."""
    blocks: list[list[Tokens]] = []
    # The free tokens and the index of each block, in order.
    rooms: list[tuple[int, int]] = []
    for sequence in sorted(sequences, key=lambda each: -len(each.ids)):
        length = len(sequence.ids)
        place = bisect.bisect_left(rooms, (length, 0))
        if place == len(rooms):
            rooms.append((seq_len, len(blocks)))
            blocks.append([])
        room, index = rooms.pop(place)
        blocks[index].append(sequence)
        bisect.insort(rooms, (room - length, index))
    return blocks
