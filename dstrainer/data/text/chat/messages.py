"""Prepare a row's message for a template: gather its reasoning, and mark the control tokens that it quotes."""

from typing import NamedTuple

from dstrainer.data.text.chat.control_tokens import ControlTokens
from dstrainer.data.text.chat.probe import REASONING_KEYS, with_reasoning
from dstrainer.data.text.chat.quoting import mark_quotes
from dstrainer.data.text.chat.reasoning import ReasoningFormat
from dstrainer.data.text.chat.template import Message
from dstrainer.data.text.records import RowError


class Turn(NamedTuple):
    # As it stands in the context of later turns.
    message: Message
    # As it is rendered to be learned. It has no think block in its content.
    answer: Message
    reasoning: str = ""
    # The reasoning in its tags, for a template that does not write it.
    think_block: str = ""


def prepare_turn(message: Message, reasoning_format: ReasoningFormat, control: ControlTokens) -> Turn:
    # Templates ask whether a key is there, and tables give every message every key.
    message = {key: value for key, value in message.items() if value is not None}
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    if message["role"] != "assistant":
        marked = _mark(message, control)
        return Turn(marked, marked)

    block = reasoning_format.block
    reasoning = _reasoning_field(message)
    inline = reasoning_format.split(message["content"])
    if inline and inline.reasoning and reasoning and inline.reasoning != reasoning.strip():
        raise RowError('a message has reasoning in a field, and other reasoning in its "content". Keep one of them.')
    if inline:
        reasoning = reasoning or inline.reasoning
        message["content"] = inline.content
    answer = _mark(message, control)
    reasoning = mark_quotes(reasoning, control.everywhere)
    if reasoning:
        answer = with_reasoning(answer, reasoning)
    if inline and not reasoning_format.is_native:
        closed = reasoning.strip() + inline.closer
        as_given = answer | {"content": inline.opener + closed + answer["content"]}
        return Turn(as_given, answer, reasoning, (inline.opener.lstrip() or block.opener) + closed)
    if reasoning and not reasoning_format.is_unknown:
        return Turn(answer, answer, reasoning, block.opener + reasoning.strip() + block.closer)
    return Turn(answer, answer, reasoning)


def _mark(message: Message, control: ControlTokens) -> Message:
    marked = {}
    for key, value in message.items():
        marked[key] = mark_quotes(value, control.in_content(message) if key == "content" else control.everywhere)
    return marked


def _reasoning_field(message: Message) -> str:
    reasoning = ""
    for key in REASONING_KEYS:
        value = message.get(key, "")
        if not isinstance(value, str):
            raise RowError(f'a message\'s "{key}" is not a string. Give the reasoning as text.')
        if reasoning and value.strip() and value.strip() != reasoning.strip():
            raise RowError(f'a message has "{key}" and other reasoning under another name. Keep one of them.')
        if value.strip():
            reasoning = value
    return reasoning
