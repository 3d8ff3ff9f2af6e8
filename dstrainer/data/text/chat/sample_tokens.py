"""Tokenize samples so that each answer follows the very ids that inference would give the model.

A tokenizer cuts its text at added tokens and treats the stretches between them alone. So a context has the ids that it
has in the whole sample, except perhaps after its last added token. Only that stretch is tokenized a second time.
"""

from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dstrainer.data.text.chat.quoting import QUOTE_MARK, quote_positions, spell_out
from dstrainer.data.text.chat.sample_text import SampleText
from dstrainer.data.text.plain_encoder import PlainEncoder
from dstrainer.data.text.records import RowError, Tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A tokenizer needs some 100 bytes for each character.
_BATCH_CHARS = 262_144
_CACHED_CHARS = 200


class _Encoded(NamedTuple):
    text: str
    ids: np.ndarray
    # The indices of the added tokens in `ids`, and where each starts in `text`.
    added: list[int]
    starts: list[int]
    # The ids to put in place of each quoted token, by its index.
    spellings: dict[int, list[int]]


class SampleTokenizer:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._plain = PlainEncoder(tokenizer)
        added = tokenizer.added_tokens_decoder
        self._added = {index: token.content for index, token in added.items() if token.content.strip()}
        # The last entry stands for all higher ids.
        self._is_added = np.zeros(max(self._added, default=0) + 2, dtype=bool)
        self._is_added[list(self._added)] = True
        self._cached_ids = lru_cache(maxsize=256)(self._ids)
        self._spelling = lru_cache(maxsize=256)(self._spell)

    def tokenize(self, samples: list[SampleText]) -> Iterator[list[Tokens]]:
        """Yield each sample's tokens. It is split where a later context joins a prompt and its answer in one token."""
        for batch in _batches(samples):
            marked = ["".join(sample) for sample in batch]
            texts = [text.replace(QUOTE_MARK, "") for text in marked]
            encodings = self._plain.call(texts).encodings
            for sample, with_marks, text, encoding in zip(batch, marked, texts, encodings, strict=True):
                encoded = self._locate(text, encoding, quote_positions(with_marks))
                yield self._mask(encoded, _answer_ranges(sample))

    def _locate(self, text: str, encoding: Any, quotes: list[int]) -> _Encoded:
        ids = encoding.ids
        encoded = _Encoded(text, np.array(ids, dtype=np.int64), [], [], {})
        quoted = set(quotes)
        for index in np.flatnonzero(self._is_added.take(encoded.ids, mode="clip")).tolist():
            first, last = encoding.token_to_chars(index)
            # The range may hold spaces that the token swallows, or a character that became the unknown token.
            start = text.find(self._added[ids[index]], first, last)
            if start < 0:
                continue
            encoded.added.append(index)
            encoded.starts.append(start)
            if start in quoted:
                encoded.spellings[index] = self._spelling(text[first:last], ids[index])
        return encoded

    def _mask(self, encoded: _Encoded, answers: list[tuple[int, int]]) -> list[Tokens]:
        samples = []
        trained = np.zeros(len(encoded.ids), dtype=bool)
        for start, end in answers:
            first_added = bisect_left(encoded.starts, start)
            last_added = bisect_left(encoded.starts, end) - 1
            self._check_stop_token(encoded, last_added, end)
            stop = encoded.added[last_added] + 1
            kept, tail = self._context_tail(encoded, first_added, start)
            if encoded.ids[kept : kept + len(tail)].tolist() == tail:
                trained[kept + len(tail) : stop] = True
                continue
            [opening] = self._plain.continuations([encoded.text[start : encoded.starts[first_added]]])
            resumed = encoded.added[first_added]
            samples.append(_splice(encoded, trained[:kept], tail, opening, range(resumed, stop)))
            trained = np.zeros_like(trained)
        if trained.any():
            samples.append(spell_out(Tokens(encoded.ids, trained), encoded.spellings))
        return samples

    def _check_stop_token(self, encoded: _Encoded, number: int, end: int) -> None:
        if number >= 0:
            token = self._added[int(encoded.ids[encoded.added[number]])]
            if encoded.starts[number] + len(token) == end:
                return
        raise RowError(
            f"the tokenizer does not read the end of {encoded.text[max(end - 30, 0) : end]!r} as a stop token. In its "
            'files, set "split_special_tokens", and that token\'s "normalized" and "single_word", to false.'
        )

    def _context_tail(self, encoded: _Encoded, added_before: int, end: int) -> tuple[int, list[int]]:
        """The context's ids: how many it shares with the sample for sure, and the rest."""
        if added_before:
            index = encoded.added[added_before - 1]
            text = encoded.text[encoded.starts[added_before - 1] : end]
            ids = self._cached_ids(text) if len(text) <= _CACHED_CHARS else self._ids(text)
            if ids[0] == encoded.ids[index]:
                return index + 1, ids[1:]
        return 0, self._ids(encoded.text[:end])

    def _ids(self, text: str) -> list[int]:
        return self._plain.ids([text])[0]

    def _spell(self, text: str, token_id: int) -> list[int]:
        [ids] = self._plain.continuations([text], split_special_tokens=True)
        if token_id not in ids:
            return ids
        # Only special tokens can be turned off. Another is not found in its two halves.
        cut = text.index(self._added[token_id]) + 1
        head, rest = self._plain.continuations([text[:cut], text[cut:]], split_special_tokens=True)
        return head + rest


def _splice(encoded: _Encoded, trained: np.ndarray, tail: list[int], opening: list[int], rest: range) -> Tokens:
    """The sample's first tokens, which `trained` is for, then the context's tail, the answer's opening and its rest."""
    kept = len(trained)
    middle = np.array(tail + opening, dtype=np.int64)
    ids = np.concatenate([encoded.ids[:kept], middle, encoded.ids[rest.start : rest.stop]])
    mask = np.arange(len(ids)) >= kept + len(tail)
    mask[:kept] = trained
    spellings = {}
    for index, spelling in encoded.spellings.items():
        if index < kept:
            spellings[index] = spelling
        elif index in rest:
            spellings[index - rest.start + kept + len(middle)] = spelling
    return spell_out(Tokens(ids, mask), spellings)


def _answer_ranges(sample: SampleText) -> list[tuple[int, int]]:
    """Where the answers are in the text without its marks."""
    ends = list(accumulate(len(piece) - piece.count(QUOTE_MARK) for piece in sample))
    return list(zip(ends[::2], ends[1::2], strict=False))


def _batches(samples: list[SampleText]) -> Iterator[list[SampleText]]:
    batch = []
    size = 0
    for sample in samples:
        batch.append(sample)
        size += sum(map(len, sample))
        if size >= _BATCH_CHARS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
