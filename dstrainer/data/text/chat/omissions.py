"""Refuse a row of which the template would leave something out.

A row's own words prove nothing: they may be short, repeated or escaped. So the template gets a chat of the same shape
with a word of its own in each place.
"""

import re
from functools import lru_cache

from dstrainer.data.text.chat.probe import (
    ANSWER,
    ASKS,
    CALLS,
    FUNCTION,
    QUESTION,
    REASONING,
    Probe,
    call_id,
    function_of,
    tool_call,
)
from dstrainer.data.text.chat.template import USE_OTHER_TEMPLATE, Message
from dstrainer.data.text.records import RowError

# Each message's role, whether it has content, and how many tools it calls.
_Shape = tuple[tuple[str, bool, int], ...]


class OmissionCheck:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._check_calls = lru_cache(maxsize=256)(self._check_calls_uncached)
        self._check_context = lru_cache(maxsize=1024)(self._check_context_uncached)

    def check(self, messages: list[Message], trained: list[int], *, has_tools: bool) -> None:
        shape = []
        for index, message in enumerate(messages[: trained[-1] + 1]):
            calls = message.get("tool_calls", [])
            has_content = bool(message["content"].strip())
            self._check_older_calls(message)
            shape.append((message["role"], has_content, len(calls)))
            if calls:
                has_arguments = any(function_of(call).get("arguments") for call in calls)
                self._check_calls(len(calls), has_arguments, has_content and index in trained)
        self._check_context(tuple(shape), has_tools)

    def _check_older_calls(self, message: Message) -> None:
        for key in ("function_call", "function_calls"):
            if message.get(key) and not re.search(rf"""[.'"]{key}\b""", self._probe.template.source):
                raise RowError(f'the chat template leaves "{key}" out. Write the calls as a list in "tool_calls".')

    def _check_calls_uncached(self, count: int, has_arguments: bool, has_content: bool) -> None:
        calls = [tool_call(number, f"{FUNCTION}_{number}_", f"{REASONING}_{number}_") for number in range(count)]
        text = self._probe.render(ASKS, CALLS | {"tool_calls": calls, "content": ANSWER if has_content else ""})
        if not text:
            # The template will refuse the row too, and say why.
            return
        written = []
        for number in range(count):
            has_all = f"{FUNCTION}_{number}_" in text and (f"{REASONING}_{number}_" in text or not has_arguments)
            written.append(has_all)
        if not any(written) and has_content:
            self._check_calls(count, has_arguments, False)
        elif not any(written):
            raise RowError(
                f'the chat template leaves "tool_calls" out. Write the calls into "content", or {USE_OTHER_TEMPLATE}.'
            )
        elif not all(written):
            raise RowError(
                'the chat template writes only one of a message\'s "tool_calls". '
                f"Give each call a message of its own, followed by its result, or {USE_OTHER_TEMPLATE}."
            )
        if has_content and not (ANSWER in text and all(written)):
            raise RowError(
                'the chat template writes a message\'s "content" or its "tool_calls", but not both. '
                f'Give the text as "reasoning_content", remove it, or {USE_OTHER_TEMPLATE}.'
            )

    def _check_context_uncached(self, shape: _Shape, has_tools: bool) -> None:
        messages = _stand_ins(shape)
        last_context = self._probe.render(*messages[:-1], prompt=True)
        for index, (role, has_content, _) in enumerate(shape):
            word = messages[index]["content"]
            if role == "assistant" or not has_content or not last_context or word in last_context:
                continue
            # A template may leave out old messages, as long as the answer to them has seen them.
            answer = next(later for later in range(index, len(shape)) if shape[later][0] == "assistant")
            if word not in self._probe.render(*messages[:answer], prompt=True):
                raise RowError(
                    f'the chat template leaves out message {index + 1}, which has the role "{role}". '
                    f'Move its text into a "user" message, or {USE_OTHER_TEMPLATE}.'
                )
        if has_tools and last_context and FUNCTION not in last_context:
            raise RowError(
                'the chat template leaves "tools" out. Describe them in the system message and remove "tools", '
                f"or {USE_OTHER_TEMPLATE}."
            )


def _stand_ins(shape: _Shape) -> list[Message]:
    messages = []
    calls_made = 0
    # The number of the call that the next result is for.
    awaited = 0
    for index, (role, has_content, calls) in enumerate(shape):
        message: Message = {"role": role, "content": f"{QUESTION}_{index}_" if has_content else ""}
        if calls:
            message["tool_calls"] = [tool_call(calls_made + number, "called") for number in range(calls)]
            awaited = calls_made
            calls_made += calls
        if role == "tool":
            message |= {"name": "called", "tool_call_id": call_id(awaited)}
            awaited += 1
        messages.append(message)
    return messages
