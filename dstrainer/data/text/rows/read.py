"""Turn published rows into records, and account for every key of each."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dstrainer.data.lines import line_error
from dstrainer.data.text.records import Chat, Content, Passage, Record, RowError
from dstrainer.data.text.row_formats import LOSS_MASKS, as_records, checked_json, is_list_of, parse_row
from dstrainer.data.text.rows.alpaca import ALPACA_KEYS, alpaca_messages
from dstrainer.data.text.rows.messages import read_messages, with_system
from dstrainer.data.text.rows.refusals import refuse_other_tasks
from dstrainer.data.text.rows.tools import as_function, read_tools
from dstrainer.data.text.rows.values import is_absent, parsed, parsed_object, without_any_nulls, without_nulls

logger = logging.getLogger(__name__)

# The keys that identify each layout: those of `row_formats`, and those that are converted to "messages".
_OWN_LAYOUTS = [("text",), ("messages",), ("prompt", "completion"), ("input_ids",)]
_CONVERTED_LAYOUTS = [("conversations",), ("conversation",), ("instruction", "output")]
LAYOUTS = _OWN_LAYOUTS + _CONVERTED_LAYOUTS

_TOKEN_KEYS = ("input_ids", "attention_mask", "labels", *LOSS_MASKS)
_CHAT_KEYS = ("system", "tools", "functions", "chat_template_kwargs")


def read_rows(path: Path, rows: Iterable[tuple[int, Any]]) -> Iterator[Record]:
    """Turn a file's rows, each with its line number, into checked records."""
    for line, row in rows:
        try:
            content, size, ignored_keys = _read_row(row)
        except RowError as error:
            raise line_error(path, line, error) from None
        if ignored_keys and isinstance(content, Passage):
            _warn_of_rendered_chats(path.parent, ignored_keys)
        for record in as_records(path, line, content, size):
            yield record._replace(ignored_keys=ignored_keys)


@functools.lru_cache(maxsize=256)
def _warn_of_rendered_chats(folder: Path, ignored_keys: tuple[str, ...]) -> None:
    """Cached, so that it warns once."""
    if layout := _find_layout(ignored_keys, _CONVERTED_LAYOUTS):
        logger.warning(
            'Rows in %s have "text" beside "%s". The text is trained as it stands, with loss on all of it. To train '
            'on the answers in the model\'s chat template instead, drop the "text" column.',
            folder,
            layout[0],
        )


def _read_row(row: Any) -> tuple[Content, int, tuple[str, ...]]:
    """The row's content, its size, and the keys that were not read."""
    if not isinstance(row, dict):
        return *parse_row(row), ()
    fields = _without_padding(row)
    refuse_other_tasks(fields)
    if fields.get("train") is False:
        raise RowError('the row has "train": false. Put that on its assistant messages, or leave the row out.')

    converted, read_keys = _convert(fields)
    content, size = parse_row(converted)
    if isinstance(content, Chat):
        options = parsed_object(fields.get("chat_template_kwargs"), '"chat_template_kwargs"')
        checked_json(options)
        content = dataclasses.replace(content, template_options=without_nulls(options))
    ignored_keys = [key for key, value in fields.items() if key not in read_keys and not is_absent(value)]
    return content, size, tuple(ignored_keys)


def _without_padding(row: dict[str, Any]) -> dict[str, Any]:
    """A table gives every object the keys of all others, with null for those that it lacked.

    A table written as JSON keeps them, and is known by a user's message with null for its tool calls. In other rows
    a null deep inside, such as an argument's value, is meant.
    """
    messages = row.get("messages", row.get("prompt"))
    if is_list_of(messages, dict):
        for message in messages or []:
            if message.get("role") == "user" and message.get("tool_calls", ()) is None:
                return without_any_nulls(row)
    return without_nulls(row)


def _find_layout(keys: Iterable[str], layouts: list[tuple[str, ...]]) -> tuple[str, ...]:
    present = set(keys)
    return next((layout for layout in layouts if present.issuperset(layout)), ())


def _convert(fields: dict[str, Any]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The row in a layout of `row_formats`, and the keys that went into it."""
    layout = _find_layout(fields, LAYOUTS)
    if layout == ("input_ids",):
        return fields | {key: parsed(fields.get(key), f'"{key}"') for key in _TOKEN_KEYS}, _TOKEN_KEYS
    if layout == ("instruction", "output"):
        return _as_chat(fields, {"messages": alpaca_messages(fields)}), ALPACA_KEYS + _CHAT_KEYS
    if layout in _CONVERTED_LAYOUTS:
        chat = _as_chat(fields, {"messages": read_messages(fields[layout[0]], layout[0])})
        # ShareGPT lists bare functions.
        chat["tools"] = [as_function(tool) for tool in chat["tools"]]
        return chat, layout + _CHAT_KEYS
    if layout == ("messages",) or ("prompt" in layout and isinstance(fields["prompt"], list)):
        lists = {key: read_messages(fields[key], key) for key in layout}
        # With the other keys, so that a row in two layouts is refused.
        return fields | _as_chat(fields, lists), layout + _CHAT_KEYS
    return fields, layout


def _as_chat(fields: dict[str, Any], lists: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    """The lists of messages, with the row's system prompt and tools."""
    first = next(iter(lists))
    tools = read_tools(fields.get("tools"))
    # OpenAI's older spelling.
    tools += [as_function(tool) for tool in read_tools(fields.get("functions"))]
    return lists | {first: with_system(lists[first], fields.get("system")), "tools": tools}
