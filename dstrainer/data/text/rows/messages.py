"""Messages in OpenAI's or ShareGPT's spelling, with the flags that say which of them carry loss."""

from typing import Any

from dstrainer.data.text.records import RowError
from dstrainer.data.text.row_formats import is_list_of, shown
from dstrainer.data.text.rows.refusals import refuse_media, refuse_media_part
from dstrainer.data.text.rows.tools import as_function, read_tool_calls
from dstrainer.data.text.rows.values import is_absent, parsed, parsed_objects

_SHAREGPT_ROLES = {
    "system": "system",
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "assistant": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
    "tool": "tool",
}
# From each flag to its value on a message without loss. These are axolotl's, ms-swift's and torchtune's.
_NO_LOSS = {"train": False, "training": False, "loss": False, "masked": True}
_LOSS_BY_RANGE = ("train_detail", "training_detail")


def read_messages(value: Any, key: str) -> list[dict[str, Any]]:
    """The messages under a row's `key`. Those without loss have a "weight" of 0."""
    messages = []
    for number, message in enumerate(parsed_objects(value, f'"{key}"'), start=1):
        messages.append(_read_message(message, f'message {number} of "{key}"'))
    return messages


def _read_message(message: dict[str, Any], name: str) -> dict[str, Any]:
    refuse_media(message, name)
    if "from" in message and "role" not in message:
        message = _from_sharegpt(message, name)
    if is_list_of(message.get("content"), dict):
        for part in message["content"]:
            _check_part(part, name)

    calls = read_tool_calls(message.pop("tool_calls", None), name)
    # OpenAI's older spelling.
    calls += _function_calls(message.pop("function_call", None), name)
    if calls:
        message["tool_calls"] = calls
    if not _pop_loss_flags(message, name):
        message["weight"] = 0
    return message


def _from_sharegpt(message: dict[str, Any], name: str) -> dict[str, Any]:
    speaker = message.pop("from")
    role = _SHAREGPT_ROLES.get(str(speaker).lower())
    if role is None:
        raise RowError(f'{name} is "from" {shown(speaker)}. Use one of {", ".join(_SHAREGPT_ROLES)}.')
    if "value" not in message and "tool_calls" not in message:
        raise RowError(f'{name} has no "value". Put its text there.')
    key = "function_call" if speaker.lower() == "function_call" else "content"
    return {"role": role, key: message.pop("value", None)} | message


def _function_calls(value: Any, name: str) -> list[dict[str, Any]]:
    """The tool calls for one {"name": ..., "arguments": ...}, or for a list of them."""
    label = f"the function call in {name}"
    value = parsed(value, label)
    if isinstance(value, dict):
        value = [value]
    functions = parsed_objects(value, label)
    if not all("name" in function for function in functions):
        raise RowError(f'{label} needs a "name" and "arguments", and is {shown(value)}.')
    return read_tool_calls([as_function(function) for function in functions], name)


def _check_part(part: dict[str, Any], name: str) -> None:
    refuse_media_part(part, name)
    for flag, no_loss in (_NO_LOSS | {"weight": 0}).items():
        if part.get(flag) == no_loss:
            raise RowError(f'a part of {name} has "{flag}". Loss is on whole messages: put the flag on the message.')


def _pop_loss_flags(message: dict[str, Any], name: str) -> bool:
    """Take the flags off a message, and return whether all allow loss on it."""
    for key in _LOSS_BY_RANGE:
        if not is_absent(message.pop(key, None)):
            raise RowError(f'{name} has "{key}". Loss is on whole messages: use "train", or "input_ids" with "labels".')
    has_loss = True
    for flag, no_loss in _NO_LOSS.items():
        if flag not in message:
            continue
        value = message.pop(flag)
        if value not in (True, False):
            raise RowError(f'{name} has "{flag}": {shown(value)}. Use true or false, without quotes.')
        if value == no_loss:
            has_loss = False
        elif message.get("role") != "assistant":
            raise RowError(f'{name} has "{flag}": {shown(value)}, but only the assistant is learned. Remove the flag.')
    return has_loss or message.get("role") != "assistant"


def with_system(messages: list[dict[str, Any]], system: Any) -> list[dict[str, Any]]:
    """The messages, with a row's "system" column as the first."""
    if is_absent(system):
        return messages
    if not isinstance(system, str):
        raise RowError(f'"system" must be a string, not {shown(system)}.')
    for message in messages:
        if message.get("role") != "system":
            continue
        if message.get("content") == system:
            return messages
        raise RowError('the row has a "system" column and a system message that differs from it. Keep one.')
    return [{"role": "system", "content": system}, *messages]
