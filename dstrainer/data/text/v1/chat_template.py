"""Chats as version 1 encodes them: one sequence each, with loss on what the template keeps of every answer.

Few templates mark those turns, and the marks do not agree on headers and end-of-turn tokens. So a turn is what the
model would generate: it starts where the prompt for it stops, and ends with its end-of-turn token.
"""

import re
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dstrainer.data.text.chat.clock import FIXED_CLOCK
from dstrainer.data.text.chat.quoting import QUOTE_MARK, any_of, mark_quotes, quote_positions, spell_out
from dstrainer.data.text.chat.template import USE_OTHER_LAYOUT
from dstrainer.data.text.plain_encoder import PlainEncoder
from dstrainer.data.text.records import Chat, RowError, Tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class RenderedChat(NamedTuple):
    text: str
    # The character ranges that carry loss.
    turns: list[tuple[int, int]]
    # A position inside each special token that a message quotes.
    quoted: list[int]


class _TurnFormat(NamedTuple):
    """What a template writes around an assistant's words."""

    generation_prompt: str
    # The header, for a template that writes none when asked for a generation prompt.
    missing_header: str
    end_of_turn: str
    # What follows the end-of-turn token of the last turn.
    trailer: str


class ChatRenderer:
    """Renders chats with one tokenizer's template."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        if not tokenizer.chat_template:
            raise RowError(f"the model's tokenizer has no chat template. Use a chat model. Or: {USE_OTHER_LAYOUT}")
        if not getattr(tokenizer, "is_fast", False):
            raise RowError(
                f"chats need a tokenizer with a tokenizer.json, which tells token offsets. {USE_OTHER_LAYOUT}"
            )
        self._tokenizer = tokenizer
        added = [token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self._special = re.compile(any_of(token.content for token in added if token.special))
        self._closing = re.compile(rf"\s*({any_of(token.content for token in added)})")

    def render(self, chat: Chat) -> RenderedChat:
        messages, tools = mark_quotes([chat.messages, chat.tools], self._special)
        text = self._apply(messages, tools)
        calls_tools = any(message.get("tool_calls") for message in messages)
        if calls_tools and text == self._apply([message | {"tool_calls": None} for message in messages], tools):
            raise RowError('the chat template leaves "tool_calls" out. Write the calls into "content".')
        turns = [self._find_turn(text, messages, tools, index) for index in chat.trained_turns]

        def unmarked(position: int) -> int:
            return position - text.count(QUOTE_MARK, 0, position)

        turns = [(unmarked(start), unmarked(end)) for start, end in turns]
        return RenderedChat(text.replace(QUOTE_MARK, ""), turns, quote_positions(text))

    def _apply(self, messages: list[dict], tools: list[dict] | None = None, *, prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=prompt,
                chat_template=FIXED_CLOCK + self._tokenizer.get_chat_template(tools=tools),
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise RowError(f"the model's chat template refuses these messages ({error}). Change the row.") from None

    @cached_property
    def _turn_format(self) -> _TurnFormat:
        """Learned by rendering a short exchange."""
        question = {"role": "user", "content": "Why?"}
        answer = {"role": "assistant", "content": "Because of zebras"}
        asked = self._apply([question])
        prompt = self._apply([question], prompt=True)
        head, found, tail = self._apply([question, answer]).partition(answer["content"])
        if not found:
            raise RowError(f'the chat template leaves the assistant\'s "content" out. {USE_OTHER_LAYOUT}')
        header = head[len(prompt) :] if asked == prompt else ""
        closing = self._closing.match(tail)
        return _TurnFormat(
            generation_prompt=prompt[len(asked) :] if prompt.startswith(asked) else "",
            # A lone space belongs to the first word's token.
            missing_header=header.rstrip(" "),
            end_of_turn=closing[1] if closing else "",
            trailer=tail[closing.end() :] if closing else "",
        )

    def _find_turn(self, text: str, messages: list[dict], tools: list[dict] | None, index: int) -> tuple[int, int]:
        """The range of characters in `text` that the model would generate for the message `index`."""
        turn_format = self._turn_format
        generation_prompt = turn_format.generation_prompt
        is_last = index + 1 == len(messages)
        # The chat up to the end of this turn.
        so_far = text if is_last else self._apply(messages[: index + 1], tools)
        so_far = so_far.removesuffix(turn_format.trailer)
        if index > 0:
            prompt = self._apply(messages[:index], tools, prompt=True) + turn_format.missing_header
        elif generation_prompt and so_far.count(generation_prompt) == 1:
            prompt = so_far.partition(generation_prompt)[0] + generation_prompt
        else:
            raise RowError("the chat starts with the assistant. Put a system or user message first.")
        start = len(prompt)
        if text.startswith(prompt) and so_far.startswith(prompt):
            if text.startswith(so_far):
                return start, len(so_far)
            if end := self._end_of_rewritten_turn(text, start, so_far[start:]):
                return start, end
        raise RowError(
            f"the chat template writes message {index + 1} or those before it differently once the chat goes on, "
            f"so the assistant's tokens cannot be told from the rest. {USE_OTHER_LAYOUT}"
        )

    def _end_of_rewritten_turn(self, text: str, start: int, as_last_turn: str) -> int | None:
        """The end of a turn that the template writes differently once the chat goes on, or None.

        Reasoning models drop the thoughts of earlier turns. That is accepted if what is left is the turn's own end.
        """
        end_of_turn = self._turn_format.end_of_turn
        if not end_of_turn:
            return None
        answer, closing, _ = text[start:].partition(end_of_turn)
        if closing and answer.strip() and as_last_turn.endswith(answer.lstrip() + closing):
            return start + len(answer + closing)
        return None


class ChatEncoderV1:
    """Makes one sequence of each chat."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._plain = PlainEncoder(tokenizer)

    @cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self._tokenizer)

    def encode(self, chats: list[Chat]) -> list[list[Tokens]]:
        nothing = RenderedChat("", [], [])
        rendered = [self._renderer.render(chat) if chat.trained_turns else nothing for chat in chats]
        encoded = self._plain.call([chat.text for chat in rendered], return_offsets_mapping=True)
        return [[each] for each in map(self._chat_tokens, rendered, encoded["input_ids"], encoded["offset_mapping"])]

    def _chat_tokens(self, chat: RenderedChat, ids: list[int], offsets: list[tuple[int, int]]) -> Tokens:
        starts, ends = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
        trained = np.zeros(len(ids), dtype=bool)
        for start, end in chat.turns:
            # Some tokenizers trim spaces from offsets, so a token of spaces has an empty range at its end.
            trained |= (ends > start) & ((starts < end) | (ends == end))
        # A special token that a message quotes is spelt out, so that it cannot end the turn or forge another.
        places = np.searchsorted(ends, chat.quoted, side="right").tolist()
        quotes = [chat.text[starts[place] : ends[place]] for place in places]
        spellings = self._plain.continuations(quotes, split_special_tokens=True) if quotes else []
        return spell_out(Tokens(np.array(ids, dtype=np.int64), trained), dict(zip(places, spellings, strict=True)))
