"""Undo what tables do to a row's values: JSON kept in strings, and null in place of what is absent."""

import json
from typing import Any

from dstrainer.data.json_rows import parse_json
from dstrainer.data.text.records import RowError
from dstrainer.data.text.row_formats import shown


def parsed(value: Any, name: str) -> Any:
    """What a JSON string holds, None for a blank one, and any other value as it is. `name` is for errors."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        return parse_json(value)
    except json.JSONDecodeError as error:
        problem = f"{name} is a string that is not valid JSON ({error.msg}: character {error.pos + 1})"
        raise RowError(f"{problem}: {shown(value)}. Write it with json.dumps.") from None
    except ValueError as error:
        raise RowError(f"in {name}, {error}") from None


def parsed_object(value: Any, name: str) -> dict[str, Any]:
    """An object, from itself or from a JSON string. It is empty if the value is absent."""
    value = parsed(value, name)
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise RowError(f"{name} must be a JSON object, not {shown(value)}.")
    return value


def parsed_objects(value: Any, name: str) -> list[dict[str, Any]]:
    """A list of objects without their null keys. The list, or each object, may be a JSON string."""
    value = parsed(value, name)
    if value is None:
        return []
    if not isinstance(value, list):
        raise RowError(f"{name} must be a list of JSON objects, not {shown(value)}.")
    return [without_nulls(parsed_object(item, f"each of {name}")) for item in value]


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def without_any_nulls(value: Any) -> Any:
    """The value without null keys at any depth."""
    if isinstance(value, list):
        return [without_any_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: without_any_nulls(item) for key, item in without_nulls(value).items()}
    return value


def is_absent(value: Any) -> bool:
    return value in (None, "", [], {}, "[]")
