"""What a template writes around an assistant's words: the header, and the token that stops generation."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from dstrainer.data.text.chat.probe import (
    ANSWER,
    ANSWERS,
    ASKS,
    ASKS_AGAIN,
    CALLS,
    FOLLOW_UP,
    RETURNS,
    Probe,
    tool_call,
)
from dstrainer.data.text.records import RowError


@dataclass(frozen=True)
class TurnFormat:
    generation_prompt: str
    # The header, for a template that writes none when asked for a generation prompt.
    missing_header: str
    # What follows the stop token of a chat's last turn.
    trailer: str
    # How an answer ends, and how one that calls tools does, through the stop token.
    answer_end: str
    call_end: str
    # If false, the template leaves these two to the next message, or does not write them at all.
    writes_end: bool


def learn_turn_format(probe: Probe, stop_tokens: Collection[str]) -> TurnFormat:
    added_token = probe.template.added_token
    asked = probe.render(ASKS)
    prompt = probe.render(ASKS, prompt=True)
    head, _, tail = probe.render(ASKS, ANSWERS).partition(ANSWER)
    between = probe.render(ASKS, ANSWERS, ASKS_AGAIN).partition(ANSWER)[2].partition(FOLLOW_UP)[0]
    generation_prompt = prompt[len(asked) :] if prompt.startswith(asked) else ""
    # A lone space belongs to the first word's token.
    header = head[len(prompt) :].rstrip(" ") if asked == prompt else ""

    if end := _end_of_stop_token(added_token, tail, between, stop_tokens):
        trailer = tail[end:]
        call_end = _stop_token_of_calls(probe, trailer) or tail[:end]
        return TurnFormat(generation_prompt, header, trailer, tail[:end], call_end, writes_end=True)

    next_token = re.compile(rf"\s*(?:{added_token.pattern})")
    trailer = tail[len(tail.rstrip()) :]
    after_answer = next_token.match(between.removeprefix(tail.rstrip()))
    answer_end = after_answer[0] if after_answer else _eos_token(probe)
    called = probe.render(ASKS, CALLS)
    after_call = next_token.match(probe.render(ASKS, CALLS, RETURNS).removeprefix(called.removesuffix(trailer)))
    call_end = after_call[0] if after_call and called else answer_end
    return TurnFormat(generation_prompt, header, trailer, answer_end, call_end, writes_end=False)


def _end_of_stop_token(added_token: re.Pattern[str], tail: str, between: str, stop_tokens: Collection[str]) -> int:
    """Where the turn ends in `tail`, which follows a chat's last answer, or 0. `between` follows an earlier answer.

    A turn may close with several tokens. But an EOS after the whole chat is none of them, nor is the next header.
    """
    end = 0
    for token in added_token.finditer(tail):
        if end:
            is_adjacent = not tail[end : token.start()].strip()
            ends_chat = between.startswith(tail[:end]) and not between.startswith(tail[: token.end()])
            starts_header = tail[token.end() : token.end() + 1].isalpha()
            if not is_adjacent or ends_chat or starts_header:
                break
        end = token.end()
        if token[0] in stop_tokens:
            break
    return end


def _stop_token_of_calls(probe: Probe, trailer: str) -> str:
    """The token that ends a turn with tool calls, however many they are."""
    one = probe.render(ASKS, CALLS).removesuffix(trailer)
    two = probe.render(ASKS, CALLS | {"tool_calls": [tool_call(0), tool_call(1)]}).removesuffix(trailer)
    token = _last_token(probe.template.added_token, one)
    return token if not two or _last_token(probe.template.added_token, two) == token else ""


def _last_token(added_token: re.Pattern[str], text: str) -> str:
    """The added token that the text ends in, if any."""
    tokens = added_token.findall(text)
    return tokens[-1] if tokens and text.rstrip().endswith(tokens[-1]) else ""


def _eos_token(probe: Probe) -> str:
    eos = probe.template.tokenizer.eos_token
    if not eos:
        raise RowError(
            "the chat template ends an answer with no token, and the tokenizer has no EOS token. "
            "Set eos_token in its tokenizer_config.json."
        )
    return str(eos)
