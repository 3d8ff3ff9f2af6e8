"""Lay out samples for a person to check, with the tokens that carry loss marked."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from dstrainer.data.text.dataset import TextDataset
from dstrainer.data.text.records import Tokens
from dstrainer.utils.text import aligned

_OPEN = "⟦"
_CLOSE = "⟧"
_GREEN = "\x1b[32m"
_RESET = "\x1b[0m"
# The data must not be able to send commands to the terminal, or to forge a mark.
_UNPRINTABLE = re.compile(f"[\x00-\x08\x0b-\x1f\x7f-\x9f{_OPEN}{_CLOSE}]")


@dataclass
class SamplePrinter:
    # Without one, ids are printed.
    tokenizer: Any
    by_token: bool
    in_colour: bool

    def lines(self, data: TextDataset, count: int) -> Iterator[str]:
        count = min(count, len(data))
        if count:
            yield f"Tokens that carry loss stand in {self._marked('brackets')}.\n"
        for number in range(count):
            index = number * len(data) // count
            sample = data.tokens(index)
            yield f"=== Sample {index + 1:,} of {len(data):,}: {len(sample.ids):,} tokens"
            yield from self._rows(sample)
            yield ""

    def _rows(self, sample: Tokens) -> Iterator[str]:
        # Nothing predicts a sample's first token.
        trained = sample.trained & (np.arange(len(sample.ids)) > 0)
        for start, stop in pairwise([0, *sample.row_starts, len(sample.ids)]):
            if start:
                yield "--- Next row, which cannot attend to those above"
            pairs = list(zip(sample.ids[start:stop].tolist(), trained[start:stop].tolist(), strict=True))
            yield self._token_table(pairs) if self.by_token else self._running_text(pairs)

    def _running_text(self, pairs: list[tuple[int, bool]]) -> str:
        parts = []
        previous: list[int] = []
        for has_loss, run in groupby(pairs, key=lambda pair: pair[1]):
            ids = [token for token, _ in run]
            # On their own, SentencePiece would drop the space before these tokens.
            context = self._decode(previous)
            text = self._decode(previous + ids)
            text = text.removeprefix(context) if text.startswith(context) else self._decode(ids)
            parts.append(self._marked(text) if has_loss else text)
            previous = ids[-1:]
        return "".join(parts)

    def _token_table(self, pairs: list[tuple[int, bool]]) -> str:
        lines = []
        for token, has_loss in pairs:
            name = self.tokenizer.convert_ids_to_tokens(token) if self.tokenizer else token
            text = _printable(repr(name))
            lines.append(f"{token:>8}  {self._marked(text) if has_loss else text}")
        return "\n".join(lines)

    def _decode(self, ids: list[int]) -> str:
        if self.tokenizer is None:
            return "".join(f" {token}" for token in ids)
        return _printable(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _marked(self, text: str) -> str:
        marked = f"{_OPEN}{text}{_CLOSE}"
        return f"{_GREEN}{marked}{_RESET}" if self.in_colour else marked


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def counts(data: TextDataset) -> str:
    """A table of the rows, samples and tokens."""

    def total(name: str) -> str:
        return f"{sum(getattr(entry.stats, name) for entry in data.entries):,}"

    trained = sum(entry.count_trained() for entry in data.entries)
    table = {
        "rows": total("rows"),
        "rows truncated": total("truncated_rows"),
        "rows cut across samples": total("cut_rows"),
        "rows dropped": total("dropped_rows"),
        "chats split into parts": total("split_chats"),
        "samples": f"{len(data):,}",
        "tokens": f"{data.token_count:,}",
        "tokens with loss": f"{trained:,} ({trained / data.token_count:.1%})",
        "tokens per sample": f"{data.token_count / len(data):,.1f} on average, {data.longest:,} at most",
    }
    return aligned({f"  {label}": value for label, value in table.items()})
