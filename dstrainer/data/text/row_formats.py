"""Turn the lines of data files into checked records, ready for the tokenizer."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dstrainer.data.json_rows import read_json_values
from dstrainer.data.text.files import line_error, read_document, read_lines

IGNORED_LABEL = -100
PASSAGE_CHARS = 32_768

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
_FORMS = '"text", "messages", "prompt" with "completion", or "input_ids"'
_SURROGATE = re.compile("[\ud800-\udfff]")
# The last place where tokenizers start a new token whatever came before: a lone space or line feed between words.
_LAST_WORD_BOUNDARY = re.compile(r".*(?:\S(?= \S)|\S\n(?=\w))", re.DOTALL)


class RowError(Exception):
    """What is wrong with one row, and the remedy. Whoever catches it adds the file and line."""


@dataclass(frozen=True)
class Passage:
    """A document, or one part of a long one."""

    text: str
    first: bool
    last: bool


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    trained_turns: list[int]


@dataclass(frozen=True)
class Tokens:
    """Token ids, and for each whether it carries loss. `last` is false while their document goes on."""

    ids: np.ndarray
    trained: np.ndarray
    last: bool = True


Content = Passage | Completion | Chat | Tokens


class Record(NamedTuple):
    path: Path
    line: int
    content: Content
    # About its length in characters, which bounds the memory of a batch.
    size: int


def is_plain_text(path: Path) -> bool:
    return path.suffix.lower() == ".txt"


def read_records(path: Path, *, pack: bool, encoding: str | None = None) -> Iterator[Record]:
    if not is_plain_text(path):
        for line, row in read_json_values(path, encoding):
            try:
                yield from _parse_row(path, line, row)
            except RowError as error:
                raise line_error(path, line, error) from None
    elif pack:
        yield from _passages(path, read_document(path, encoding))
    else:
        for numbered_line in read_lines(path, encoding, "Split it, or turn packing on."):
            yield from _passages(path, [numbered_line])


def _passages(path: Path, parts: Iterable[tuple[int, str]]) -> Iterator[Record]:
    """One document in passages of bounded size, because a tokenizer needs some 100 bytes for each character."""
    text, line, first = "", 0, True
    for number, part in parts:
        line = line or number
        text += part
        start = 0
        while len(text) - start > PASSAGE_CHARS:
            boundary = _LAST_WORD_BOUNDARY.match(text, start, start + PASSAGE_CHARS)
            end = boundary.end() if boundary else start + PASSAGE_CHARS
            yield Record(path, line, Passage(text[start:end], first, last=False), end - start)
            start, line, first = end, number, False
        text = text[start:]
    if line:
        yield Record(path, line, Passage(text, first, last=True), len(text))


def _parse_row(path: Path, line: int, row: Any) -> Iterator[Record]:
    if not isinstance(row, dict):
        raise RowError(f"a row must be a JSON object with {_FORMS}, not {_shown(row)}.")
    # Tables exported as JSON write null in the columns that a row does not use.
    fields = {key: value for key, value in row.items() if value is not None}
    keys = [key for key in ("text", "messages", "prompt", "completion", "input_ids") if key in fields]
    match keys:
        case ["text"]:
            yield from _passages(path, [(line, _string(fields, "text"))])
        case ["input_ids"]:
            yield Record(path, line, _parse_ids(fields), len(fields["input_ids"]))
        # Many chat sets repeat the first question as "prompt".
        case ["messages"] | ["messages", "prompt"]:
            yield Record(path, line, *_parse_chat(fields, [], _messages(fields, "messages")))
        case ["prompt", "completion"] if isinstance(fields["prompt"], list):
            yield Record(path, line, *_parse_chat(fields, _messages(fields, "prompt"), _messages(fields, "completion")))
        case ["prompt", "completion"]:
            prompt, completion = _string(fields, "prompt"), _string(fields, "completion")
            yield Record(path, line, Completion(prompt, completion), len(prompt) + len(completion))
        case [] | ["prompt"] | ["completion"]:
            raise RowError(f"a row needs {_FORMS}. This one has values for {_shown(list(fields))}: rename or add keys.")
        case _:
            raise RowError(f"the row is ambiguous, as it has {_shown(keys)}. Keep only one of {_FORMS}.")


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else text[:77] + "..."


def _string(fields: dict[str, Any], key: str) -> str:
    if not isinstance(fields[key], str):
        raise RowError(f'"{key}" must be a string, not {_shown(fields[key])}.')
    _refuse_surrogates(fields[key])
    return fields[key]


def _refuse_surrogates(text: str) -> None:
    if half := _SURROGATE.search(text):
        raise RowError(f"the text has the lone surrogate {half[0]!a}, which is half a character. Remove it.")


def _parse_chat(fields: dict[str, Any], context: list[dict], turns: list[dict]) -> tuple[Chat, int]:
    """The chat, with loss on the assistant's part of `turns` only, and its size."""
    tools = fields.get("tools") or None
    if tools is not None and not _is_list_of(tools, dict):
        raise RowError(f'"tools" must be a list of JSON objects, not {_shown(tools)}.')
    text = json.dumps([context, turns, tools], ensure_ascii=False)
    _refuse_surrogates(text)
    trained = [
        index
        for index, message in enumerate(turns, start=len(context))
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    return Chat(context + turns, tools, trained), len(text)


def _is_list_of(value: Any, *kinds: type) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= set(kinds)


def _messages(fields: dict[str, Any], key: str) -> list[dict[str, Any]]:
    if not _is_list_of(fields[key], dict):
        raise RowError(f'"{key}" must be a list of objects with "role" and "content", not {_shown(fields[key])}.')
    return [_parse_message(message, f'message {n} of "{key}"') for n, message in enumerate(fields[key], start=1)]


def _parse_message(message: dict[str, Any], name: str) -> dict[str, Any]:
    role, content = message.get("role"), message.get("content")
    if role not in _ROLES:
        raise RowError(f'{name} has the "role" {_shown(role)}. Use one of {", ".join(_ROLES)}.')
    if message.get("weight") not in (None, 0, 1):
        raise RowError(f'{name} has the "weight" {_shown(message["weight"])}. Use 0 (no loss) or 1.')
    if content is None and message.get("tool_calls"):
        content = ""
    elif _is_list_of(content, dict) and all(isinstance(part.get("text"), str) for part in content or []):
        content = "".join(part["text"] for part in content or [])
    if not isinstance(content, str):
        raise RowError(f'the "content" of {name} must be a string or a list of text parts, not {_shown(content)}.')
    return message | {"content": content}


def _parse_ids(fields: dict[str, Any]) -> Tokens:
    ids = _integers(fields, "input_ids")
    trained = np.ones(len(ids), dtype=bool)
    real = _mask(fields, "attention_mask") if "attention_mask" in fields else trained.copy()
    if real.any() and np.ptp(np.flatnonzero(real)) + 1 != real.sum():
        raise RowError('"attention_mask" has a 0 between two 1s. Only padding at either end can be masked.')
    if "labels" in fields:
        labels = _integers(fields, "labels")
        trained = labels != IGNORED_LABEL
        if (labels != ids)[trained & real].any():
            raise RowError(f'each of "labels" must be {IGNORED_LABEL} or the id at its place. Do not shift them.')
    for key in _LOSS_MASKS:
        if key in fields:
            trained &= _mask(fields, key)
    return Tokens(ids[real], trained[real])


def _integers(fields: dict[str, Any], key: str, *other_kinds: type) -> np.ndarray:
    values = fields[key]
    if not _is_list_of(values, int, *other_kinds):
        odd = next(v for v in values if type(v) not in (int, *other_kinds)) if isinstance(values, list) else values
        raise RowError(f'"{key}" has {_shown(odd)}. It must be a flat list of whole numbers, such as [1, 0].')
    if len(values) != len(fields["input_ids"]):
        raise RowError(f'"{key}" has {len(values)} values and "input_ids" {len(fields["input_ids"])}. Make them equal.')
    try:
        return np.array(values, dtype=np.int64)
    except OverflowError:
        raise RowError(f'"{key}" has {_shown(max(values, key=abs))}, which is outside any vocabulary.') from None


def _mask(fields: dict[str, Any], key: str) -> np.ndarray:
    values = _integers(fields, key, bool)
    if ((values != 0) & (values != 1)).any():
        raise RowError(f'"{key}" may hold only 0 and 1.')
    return values == 1
