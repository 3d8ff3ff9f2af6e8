"""Tell a template's control tokens, which stay text in a message, from the tokens that a user added to be learned."""

import re
from collections.abc import Collection

from dstrainer.data.text.chat.probe import (
    ANSWERS,
    ASKS,
    ASKS_AGAIN,
    CALLS,
    INSTRUCTS,
    QUESTION,
    RETURNS,
    Probe,
)
from dstrainer.data.text.chat.quoting import any_of
from dstrainer.data.text.chat.reasoning import ThinkBlock
from dstrainer.data.text.chat.template import Message

_TESTED_AT_AN_END = re.compile(r"""\.(?:starts|ends)with\(\s*['"]([^'"]+)['"]""")


class ControlTokens:
    """Patterns of the tokens to quote. `stop_tokens` are all that end a turn."""

    def __init__(self, probe: Probe, think: ThinkBlock, stop_tokens: Collection[str]) -> None:
        source = probe.template.source
        tokenizer = probe.template.tokenizer
        named = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token} - {None}
        reserved = {*named, *stop_tokens}

        def tokens_in(text: str) -> set[str]:
            # A user may add a word or a sign that the template happens to use.
            return {token for token in probe.template.added_token.findall(text) if _is_markup(token)}

        chat = probe.render(ASKS, ANSWERS, ASKS_AGAIN, prompt=True)
        instructed = probe.render(INSTRUCTS, ASKS, ANSWERS, ASKS_AGAIN, prompt=True) or chat
        in_default_system_message = tokens_in(chat) - tokens_in(instructed)
        control = reserved | tokens_in(instructed) | tokens_in(probe.render(ASKS, CALLS, RETURNS))
        control = (control | tokens_in(source)) - (in_default_system_message - reserved)
        # Templates cut a message at a think tag, whether or not that is a token.
        control |= {tag for tag in think.tags if tag in source}
        self.everywhere = _pattern(control)

        in_calls = tokens_in(probe.render(ASKS, CALLS).partition(QUESTION)[2])
        call_markup = in_calls - tokens_in(chat.partition(QUESTION)[2]) - reserved - set(think.tags)
        self._in_answers = _pattern(control - call_markup)

        self._wrappers = tuple(control.intersection(_TESTED_AT_AN_END.findall(source)) - reserved - set(think.tags))
        self._in_wrapped = _pattern(control.difference(self._wrappers))

    def in_content(self, message: Message) -> re.Pattern[str]:
        """The tokens to quote in a message's content. Data sets write tool calls and results there, in their tags."""
        content = message["content"]
        if message["role"] == "assistant":
            return self._in_answers
        if message["role"] == "user" and content.startswith(self._wrappers) and content.endswith(self._wrappers):
            return self._in_wrapped
        return self.everywhere


def _is_markup(token: str) -> bool:
    return len(token) > 1 and not token.strip().replace("_", "").isalnum()


def _pattern(tokens: set[str]) -> re.Pattern[str]:
    return re.compile(any_of(tokens))
