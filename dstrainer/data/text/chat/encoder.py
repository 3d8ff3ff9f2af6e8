"""Turn chats into token ids, with loss on each trained answer in the context that inference would give it."""

import json
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from dstrainer.data.text.chat.probe import Probe
from dstrainer.data.text.chat.renderer import ChatRenderer
from dstrainer.data.text.chat.sample_text import SampleText
from dstrainer.data.text.chat.sample_tokens import SampleTokenizer
from dstrainer.data.text.chat.template import USE_OTHER_LAYOUT, Template
from dstrainer.data.text.records import Chat, RowError, Tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MAX_SETTING_CHARS = 32


class ChatEncoder:
    """Encodes chats with a tokenizer's template. `stop_ids` are the EOS ids of the model's generation config."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stop_ids: Sequence[int] = ()) -> None:
        if not tokenizer.chat_template:
            raise RowError(
                "the model's tokenizer has no chat template. Use a chat model, or pass --task.chat_template. "
                f"Or: {USE_OTHER_LAYOUT}"
            )
        if not getattr(tokenizer, "is_fast", False):
            raise RowError(
                f"chats need a tokenizer with a tokenizer.json, which tells token offsets. {USE_OTHER_LAYOUT}"
            )
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        known_ids = [*stop_ids, tokenizer.eos_token_id]
        self._stop_tokens = {added[index].content for index in known_ids if index in added}
        self._sample_tokenizer = SampleTokenizer(tokenizer)
        self._template = lru_cache(maxsize=8)(lambda source: Template(tokenizer, source))
        self._renderer = lru_cache(maxsize=64)(self._make_renderer)

    def encode(self, chats: list[Chat]) -> list[list[Tokens]]:
        """Each chat's samples: none if it has no answer to learn, and several if one cannot hold all its contexts."""
        rendered = [self._render(chat) for chat in chats]
        tokens = self._sample_tokenizer.tokenize(list(chain.from_iterable(rendered)))
        return [list(chain.from_iterable(islice(tokens, len(samples)))) for samples in rendered]

    def template_stop_ids(self) -> list[int]:
        """The ids that end an answer and a tool call. The model is taught these, so generation has to stop at them."""
        tokens = self._renderer(self._source(None), "{}", False).stop_tokens
        return self._tokenizer.convert_tokens_to_ids(list(dict.fromkeys(tokens)))

    def _render(self, chat: Chat) -> list[SampleText]:
        if not chat.trained_turns:
            return []
        settings = {name: value for name, value in chat.template_options.items() if _is_setting(value)}
        renderer = self._renderer(self._source(chat.tools or None), json.dumps(settings), bool(chat.tools))
        return renderer.render(chat)

    def _source(self, tools: list[dict[str, Any]] | None) -> str:
        try:
            return str(self._tokenizer.get_chat_template(tools=tools))
        except ValueError:
            names = ", ".join(self._tokenizer.chat_template)
            raise RowError(
                f'none of the tokenizer\'s chat templates ({names}) is named "default". '
                "Pass the file of one with --task.chat_template."
            ) from None

    def _make_renderer(self, source: str, settings: str, has_tools: bool) -> ChatRenderer:
        return ChatRenderer(Probe(self._template(source), json.loads(settings), has_tools=has_tools), self._stop_tokens)


def _is_setting(value: Any) -> bool:
    """Whether an option may change the format. Longer values, such as documents, differ from row to row."""
    if isinstance(value, str):
        return len(value) <= _MAX_SETTING_CHARS
    return value is None or isinstance(value, bool | int | float)
