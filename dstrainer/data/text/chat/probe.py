"""Show a template made-up chats, to learn how it behaves and in which form it wants its messages."""

import json
from dataclasses import dataclass
from typing import Any

from dstrainer.data.text.chat.template import USE_OTHER_LAYOUT, Message, Options, Template
from dstrainer.data.text.records import RowError

# Words that no template has, so that they can be found in its output.
SYSTEM = "Quokka"
QUESTION = "Narwhal"
FOLLOW_UP = "Axolotl"
ANSWER = "Pangolin"
REASONING = "Capybara"
RESULT = "Wombat"
FUNCTION = "okapi"
ARGUMENT = "Tapir"

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": ["x"]}
_TOOL = {"type": "function", "function": {"name": FUNCTION, "description": "Looks up.", "parameters": _PARAMETERS}}


def call_id(number: int) -> str:
    # Mistral's templates want nine letters or digits.
    return f"call{number:05}"


def tool_call(number: int = 0, name: str = FUNCTION, argument: str = ARGUMENT) -> dict[str, Any]:
    return {"id": call_id(number), "type": "function", "function": {"name": name, "arguments": {"x": argument}}}


def with_reasoning(message: Message, reasoning: str) -> Message:
    """The message with its reasoning under each name that templates read."""
    return message | dict.fromkeys(REASONING_KEYS, reasoning)


def function_of(call_or_tool: dict[str, Any]) -> dict[str, Any]:
    """The part with the name, whether or not it is wrapped in "function"."""
    function = call_or_tool.get("function")
    return function if isinstance(function, dict) else call_or_tool


INSTRUCTS = {"role": "system", "content": SYSTEM}
ASKS = {"role": "user", "content": QUESTION}
ANSWERS = {"role": "assistant", "content": ANSWER}
ASKS_AGAIN = {"role": "user", "content": FOLLOW_UP}
CALLS = {"role": "assistant", "content": "", "tool_calls": [tool_call()]}
RETURNS = {"role": "tool", "content": RESULT, "name": FUNCTION, "tool_call_id": call_id(0)}


@dataclass(frozen=True)
class Dialect:
    """The form in which a template wants its messages."""

    content_in_parts: bool = False
    arguments_as_json: bool = False
    # For a message that only calls tools: "empty", "null" or "absent".
    content_beside_calls: str = "empty"

    def translate(self, message: Message) -> Message:
        calls = message.get("tool_calls")
        if calls and self.arguments_as_json:
            message = message | {"tool_calls": [_with_json_arguments(call) for call in calls]}
        if calls and not message["content"]:
            if self.content_beside_calls == "null":
                return message | {"content": None}
            if self.content_beside_calls == "absent":
                return {key: value for key, value in message.items() if key != "content"}
        if self.content_in_parts:
            return message | {"content": [{"type": "text", "text": message["content"]}]}
        return message


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = function_of(call)
    arguments = function.get("arguments", {})
    if isinstance(arguments, str):
        return call
    changed = function | {"arguments": json.dumps(arguments, ensure_ascii=False)}
    return changed if function is call else call | {"function": changed}


class Probe:
    """Renders made-up chats with a row's options, and with a tool if the row has any."""

    def __init__(self, template: Template, options: Options, *, has_tools: bool) -> None:
        self.template = template
        self.options = options
        self._tools = [_TOOL] if has_tools else None
        self.dialect = self._dialect_for_calls(self._wants_parts())

    def render(self, *messages: Message, prompt: bool = False, **options: Any) -> str:
        """The template's output, or nothing if it refuses."""
        try:
            return self._render(self.dialect, messages, self.options | options, prompt=prompt)
        except RowError:
            return ""

    def _render(self, dialect: Dialect, messages: tuple[Message, ...], options: Options, *, prompt: bool) -> str:
        translated = [dialect.translate(message) for message in messages]
        return self.template.render(translated, self._tools, options, prompt=prompt)

    def _wants_parts(self) -> bool:
        problems = []
        for in_parts in (False, True):
            try:
                text = self._render(Dialect(in_parts), (ASKS, ANSWERS), self.options, prompt=False)
            except RowError as error:
                problems.append(error)
                continue
            if QUESTION in text and ANSWER in text and repr(ANSWER) not in text:
                return in_parts
            problems.append(RowError(f'the chat template leaves a message\'s "content" out. {USE_OTHER_LAYOUT}'))
        raise problems[0]

    def _dialect_for_calls(self, in_parts: bool) -> Dialect:
        for as_json in (False, True):
            chosen = None
            best = ""
            for content in ("empty", "absent", "null"):
                dialect = Dialect(in_parts, as_json, content)
                text = self._written_call(dialect)
                # Shorter is better if it ends alike: the other has an empty text block, or the word None.
                if text and (not best or (len(text) < len(best) and best.endswith(text.partition(ARGUMENT)[2]))):
                    chosen = dialect
                    best = text
            if chosen:
                return chosen
        return Dialect(in_parts)

    def _written_call(self, dialect: Dialect) -> str:
        """A chat that ends in a tool call, or nothing if the template does not write that properly."""
        try:
            text = self._render(dialect, (ASKS, CALLS), self.options, prompt=False)
        except RowError:
            return ""
        is_python_dict = repr({"x": ARGUMENT}) in text
        return text if ARGUMENT in text and not is_python_dict else ""
