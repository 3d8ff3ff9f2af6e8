"""Alpaca's instruction, input and output, as a chat."""

from typing import Any

from dstrainer.data.text.records import RowError
from dstrainer.data.text.row_formats import is_list_of, shown
from dstrainer.data.text.rows.values import parsed

ALPACA_KEYS = ("instruction", "input", "output", "history")


def alpaca_messages(row: dict[str, Any]) -> list[dict[str, Any]]:
    """The exchanges of "history", and then the row's own. A line feed joins its instruction and its input."""
    for key in ("instruction", "input", "output"):
        if not isinstance(row.get(key, ""), str):
            raise RowError(f'"{key}" must be a string, not {shown(row[key])}.')
    question = "\n".join(filter(None, [row["instruction"], row.get("input")]))
    messages = []
    for user, assistant in [*_history(row), (question, row["output"])]:
        messages.append({"role": "user", "content": user})
        messages.append({"role": "assistant", "content": assistant})
    return messages


def _history(row: dict[str, Any]) -> list[list[str]]:
    history = parsed(row.get("history"), '"history"')
    if history is None:
        return []
    if not is_list_of(history, list) or not all(is_list_of(pair, str) and len(pair) == 2 for pair in history):
        raise RowError(f'"history" must be a list of [question, answer] pairs, not {shown(history)}.')
    return history
