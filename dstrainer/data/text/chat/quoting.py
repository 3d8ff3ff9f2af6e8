"""Keep a control token that a message only quotes from ending the turn or forging another.

The token is broken up by a mark before the template sees it. After tokenizing, it is replaced by its spelling.
"""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from dstrainer.data.text.records import RowError, Tokens

# A Unicode noncharacter. It follows the first character of a quoted token.
QUOTE_MARK = "\ufdd0"


def any_of(words: Iterable[str]) -> str:
    """A pattern that matches the longest of the words, and never matches if there are none."""
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"


def mark_quotes(value: Any, tokens: re.Pattern[str]) -> Any:
    """Copy a JSON value, with `QUOTE_MARK` put into each match of `tokens` in its strings."""
    if isinstance(value, str):
        if QUOTE_MARK in value:
            raise RowError("a message has U+FDD0, which is not a character. Remove it.")
        return tokens.sub(lambda token: token[0][0] + QUOTE_MARK + token[0][1:], value)
    if isinstance(value, list):
        return [mark_quotes(item, tokens) for item in value]
    if isinstance(value, dict):
        return {mark_quotes(key, tokens): mark_quotes(item, tokens) for key, item in value.items()}
    return value


def quote_positions(marked: str) -> list[int]:
    """Where each quoted token starts, once the marks have been removed from the text."""
    positions = []
    for marks_before, mark in enumerate(re.finditer(QUOTE_MARK, marked)):
        positions.append(mark.start() - marks_before - 1)
    return positions


def spell_out(tokens: Tokens, spellings: dict[int, list[int]]) -> Tokens:
    """Replace the token at each index in `spellings` by the ids there, which carry loss if it did."""
    if not spellings:
        return tokens
    lengths = np.ones(len(tokens.ids), dtype=np.int64)
    for index, spelling in spellings.items():
        lengths[index] = len(spelling)
    ids = tokens.ids.repeat(lengths)
    ends = lengths.cumsum()
    for index, spelling in spellings.items():
        ids[ends[index] - len(spelling) : ends[index]] = spelling
    return Tokens(ids, tokens.trained.repeat(lengths))
