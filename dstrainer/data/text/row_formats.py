"""The layouts that a row of a text data set can have, and the parser of each. `rows/` converts others to these."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from dstrainer.data.lines import line_error
from dstrainer.data.text.records import (
    IGNORED_LABEL,
    Chat,
    Completion,
    Content,
    Passage,
    Record,
    RowError,
    Tokens,
    split_document,
)

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
_SURROGATE = re.compile("[\ud800-\udfff]")

# Takes a row's fields that are not null. Returns the content and about its length in characters, or raises RowError.
RowParser = Callable[[dict[str, Any]], tuple[Content, int]]


def _parse_text(fields: dict[str, Any]) -> tuple[Content, int]:
    text = _string(fields, "text")
    return Passage(text, first=True, last=True), len(text)


def _parse_messages(fields: dict[str, Any]) -> tuple[Content, int]:
    return _chat(fields, context=[], turns=_messages(fields, "messages"))


def _parse_prompt_and_completion(fields: dict[str, Any]) -> tuple[Content, int]:
    if isinstance(fields["prompt"], list):
        return _chat(fields, context=_messages(fields, "prompt"), turns=_messages(fields, "completion"))
    prompt = _string(fields, "prompt")
    completion = _string(fields, "completion")
    return Completion(prompt, completion), len(prompt) + len(completion)


def _parse_input_ids(fields: dict[str, Any]) -> tuple[Content, int]:
    ids = _integers(fields, "input_ids")
    attended = np.ones(len(ids), dtype=bool)
    if "attention_mask" in fields:
        attended = _mask(fields, "attention_mask")
    positions = np.flatnonzero(attended)
    if (np.diff(positions) > 1).any():
        raise RowError('"attention_mask" has a 0 between two 1s. Only padding at either end can be masked.')

    trained = np.ones(len(ids), dtype=bool)
    if "labels" in fields:
        labels = _integers(fields, "labels")
        trained = labels != IGNORED_LABEL
        if (labels != ids)[trained & attended].any():
            raise RowError(f'each of "labels" must be {IGNORED_LABEL} or the id at its place. Do not shift them.')
    for key in LOSS_MASKS:
        if key in fields:
            trained &= _mask(fields, key)
    return Tokens(ids[attended], trained[attended]), len(ids)


# From the keys that identify a layout to its parser. A row has a layout if, of all keys in this table, it has exactly
# that layout's. So a row that has a new key beside an old layout's is refused, unless that pair is listed as well.
# Name a new layout in `_LAYOUT_NAMES` too.
ROW_LAYOUTS: dict[tuple[str, ...], RowParser] = {
    ("text",): _parse_text,
    ("messages",): _parse_messages,
    # Many chat sets repeat the first question as "prompt".
    ("messages", "prompt"): _parse_messages,
    ("prompt", "completion"): _parse_prompt_and_completion,
    ("input_ids",): _parse_input_ids,
}
_LAYOUT_NAMES = (
    '"text", "messages", "conversations", "prompt" with "completion", "instruction" with "output", or "input_ids"'
)

LAYOUT_KEYS = list(dict.fromkeys(chain.from_iterable(ROW_LAYOUTS)))
_PARSERS = {frozenset(keys): parser for keys, parser in ROW_LAYOUTS.items()}


def parse_rows(path: Path, rows: Iterable[tuple[int, Any]]) -> Iterator[Record]:
    """Turn numbered rows into checked records, with no regard for keys outside their layout."""
    for line, row in rows:
        try:
            content, size = parse_row(row)
        except RowError as error:
            raise line_error(path, line, error) from None
        yield from as_records(path, line, content, size)


def as_records(path: Path, line: int, content: Content, size: int) -> Iterator[Record]:
    if isinstance(content, Passage):
        yield from split_document(path, [(line, content.text)])
    else:
        yield Record(path, line, content, size)


def parse_row(row: Any) -> tuple[Content, int]:
    if not isinstance(row, dict):
        raise RowError(f"a row must be a JSON object with {_LAYOUT_NAMES}, not {shown(row)}.")
    # Tables exported as JSON write null in the columns that a row does not use.
    fields = {key: value for key, value in row.items() if value is not None}
    keys = [key for key in LAYOUT_KEYS if key in fields]
    if parser := _PARSERS.get(frozenset(keys)):
        return parser(fields)
    is_incomplete = any(layout.issuperset(keys) for layout in _PARSERS)
    if is_incomplete:
        raise RowError(
            f"a row needs {_LAYOUT_NAMES}. This one has values for {shown(list(fields))}: rename or add keys."
        )
    raise RowError(f"the row is ambiguous, as it has {shown(keys)}. Keep only one of {_LAYOUT_NAMES}.")


def shown(value: Any) -> str:
    """The value as JSON, shortened for a message."""
    text = json.dumps(value, default=repr)
    return text if len(text) <= 80 else text[:77] + "..."


def _string(fields: dict[str, Any], key: str) -> str:
    if not isinstance(fields[key], str):
        raise RowError(f'"{key}" must be a string, not {shown(fields[key])}.')
    refuse_surrogates(fields[key])
    return fields[key]


def refuse_surrogates(text: str) -> None:
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise RowError(f"the text has the lone surrogate {half[0]!a}, which is half a character. Remove it.")


def checked_json(value: Any) -> str:
    """The value as JSON, if a template can write all of it as text."""
    try:
        text = json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        # Only tables have other types, such as bytes and dates.
        raise RowError(f"the chat holds a value that is not JSON ({error}). Store it as a string.") from None
    refuse_surrogates(text)
    return text


def _chat(fields: dict[str, Any], context: list[dict], turns: list[dict]) -> tuple[Chat, int]:
    """The chat, with loss on the assistant's part of `turns` only, and its size."""
    tools = fields.get("tools") or None
    if tools is not None and not is_list_of(tools, dict):
        raise RowError(f'"tools" must be a list of JSON objects, not {shown(tools)}.')
    text = checked_json([context, turns, tools])
    trained = []
    for index, message in enumerate(turns, start=len(context)):
        if message["role"] == "assistant" and message.get("weight") != 0:
            trained.append(index)
    return Chat(context + turns, tools, trained), len(text)


def is_list_of(value: Any, *kinds: type) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= set(kinds)


def _messages(fields: dict[str, Any], key: str) -> list[dict[str, Any]]:
    if not is_list_of(fields[key], dict):
        raise RowError(f'"{key}" must be a list of objects with "role" and "content", not {shown(fields[key])}.')
    return [_parse_message(message, f'message {n} of "{key}"') for n, message in enumerate(fields[key], start=1)]


def _parse_message(message: dict[str, Any], name: str) -> dict[str, Any]:
    """Check a message, and make its content one string. `name` says which message it is in errors."""
    role = message.get("role")
    content = message.get("content")
    if role not in _ROLES:
        raise RowError(f'{name} has the "role" {shown(role)}. Use one of {", ".join(_ROLES)}.')
    if message.get("weight") not in (None, 0, 1):
        raise RowError(f'{name} has the "weight" {shown(message["weight"])}. Use 0 (no loss) or 1.')
    if content is None and message.get("tool_calls"):
        content = ""
    elif is_list_of(content, dict) and all(isinstance(part.get("text"), str) for part in content or []):
        content = "".join(part["text"] for part in content or [])
    if not isinstance(content, str):
        raise RowError(f'the "content" of {name} must be a string or a list of text parts, not {shown(content)}.')
    return message | {"content": content}


def _integers(fields: dict[str, Any], key: str, *other_kinds: type) -> np.ndarray:
    """A field that has one integer for each of the row's `input_ids`."""
    values = fields[key]
    kinds = (int, *other_kinds)
    if not is_list_of(values, *kinds):
        odd = values
        if isinstance(values, list):
            odd = next(value for value in values if type(value) not in kinds)
        raise RowError(f'"{key}" has {shown(odd)}. It must be a flat list of whole numbers, such as [1, 0].')
    if len(values) != len(fields["input_ids"]):
        raise RowError(f'"{key}" has {len(values)} values and "input_ids" {len(fields["input_ids"])}. Make them equal.')
    try:
        return np.array(values, dtype=np.int64)
    except OverflowError:
        raise RowError(f'"{key}" has {shown(max(values, key=abs))}, which is outside any vocabulary.') from None


def _mask(fields: dict[str, Any], key: str) -> np.ndarray:
    values = _integers(fields, key, bool)
    if ((values != 0) & (values != 1)).any():
        raise RowError(f'"{key}" may hold only 0 and 1.')
    return values == 1
