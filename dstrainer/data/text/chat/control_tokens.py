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
_CHAT = (ASKS, ANSWERS, ASKS_AGAIN)


class ControlTokens:
    """Patterns of the tokens to quote. `stop_tokens` are all that end a turn."""

    def __init__(self, probe: Probe, think: ThinkBlock, stop_tokens: Collection[str]) -> None:
        source = probe.template.source
        tokenizer = probe.template.tokenizer
        named = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token} - {None}
        # Templates cut a message at a think tag, whether or not that is a token.
        think_tags = {tag for tag in think.tags if tag in source}
        always = {*named, *stop_tokens, *think_tags, *_tokens_in(probe, "".join(think_tags))}

        control = always | _written_by_template(probe)
        self.everywhere = _pattern(control)
        self._in_answers = _pattern(control - (_written_by_model(probe) - always))
        self._wrappers = tuple(control.intersection(_TESTED_AT_AN_END.findall(source)) - always)
        self._in_wrapped = _pattern(control.difference(self._wrappers))

    def in_content(self, message: Message) -> re.Pattern[str]:
        """The tokens to quote in a message's content. Data sets write tool calls and results there, in their tags."""
        content = message["content"]
        if message["role"] == "assistant":
            return self._in_answers
        if message["role"] == "user" and content.startswith(self._wrappers) and content.endswith(self._wrappers):
            return self._in_wrapped
        return self.everywhere


def _written_by_template(probe: Probe) -> set[str]:
    """Its tokens, but for those that its system prompt only talks about, as in "Put the result in <answer> tags"."""
    default = probe.render(*_CHAT, prompt=True)
    instructed = probe.render(INSTRUCTS, *_CHAT, prompt=True) or default
    talked_about = _tokens_in(probe, default) - _tokens_in(probe, instructed)
    preamble, _, turns = instructed.partition(QUESTION)
    for token in _tokens_in(probe, preamble):
        if re.search(rf"\w {re.escape(token)}", preamble):
            talked_about |= {token, f"{token[0]}/{token[1:]}"}
    turns += probe.render(ASKS, CALLS, RETURNS).partition(QUESTION)[2]
    return (_tokens_in(probe, probe.template.source + instructed) - talked_about) | _tokens_in(probe, turns)


def _written_by_model(probe: Probe) -> set[str]:
    """The tokens in a tool call, and those with which a prompt starts the answer. None of them parts two turns."""
    inside = probe.render(ASKS, CALLS).partition(QUESTION)[2] + probe.render(ASKS, prompt=True).partition(QUESTION)[2]
    return _tokens_in(probe, inside) - _tokens_in(probe, probe.render(*_CHAT).partition(QUESTION)[2])


def _tokens_in(probe: Probe, text: str) -> set[str]:
    """The added tokens in a text. A user may also add a word or a sign that the template happens to use."""
    tokens = set()
    for token in probe.template.added_token.findall(text):
        if len(token) > 1 and not token.strip().replace("_", "").isalnum():
            tokens.add(token)
    return tokens


def _pattern(tokens: set[str]) -> re.Pattern[str]:
    return re.compile(any_of(tokens))
