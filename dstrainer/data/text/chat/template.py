"""Run a chat template through transformers, as inference does."""

import re
from typing import TYPE_CHECKING, Any

from dstrainer.data.text.chat.clock import FIXED_CLOCK
from dstrainer.data.text.chat.quoting import QUOTE_MARK, any_of
from dstrainer.data.text.records import RowError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None
Options = dict[str, Any]

USE_OTHER_LAYOUT = 'Write the rows as "prompt" and "completion" strings, or as "input_ids" with "labels".'
USE_OTHER_TEMPLATE = "pass another template with --task.chat_template"

_SET_BY_THE_ROW = ("messages", "tools", "add_generation_prompt")
_ESCAPED_MARK = ascii(QUOTE_MARK).strip("'")


class Template:
    """One Jinja template, and the added tokens of the tokenizer that it writes for."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", source: str) -> None:
        self.tokenizer = tokenizer
        self.source = source
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self.added_token = re.compile(any_of(added))

    def render(self, messages: list[Message], tools: Tools, options: Options, *, prompt: bool = False) -> str:
        source = _assignments(options) + FIXED_CLOCK + self.source
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=prompt,
                chat_template=source,
                row_options=options,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise RowError(
                f"the model's chat template refuses these messages ({error}). Change the row, or {USE_OTHER_TEMPLATE}."
            ) from None
        if _ESCAPED_MARK in text and _ESCAPED_MARK in repr([messages, tools, options]).replace("\\\\", ""):
            # The template printed a marked string as Python or as ASCII JSON.
            text = text.replace(_ESCAPED_MARK, QUOTE_MARK)
        return str(text)


def _assignments(options: Options) -> str:
    """Jinja that makes variables of the options. As keywords, they could set transformers' own, such as `tokenize`."""
    lines = []
    for name in options:
        if name in _SET_BY_THE_ROW or not name.isidentifier():
            raise RowError(f'"chat_template_kwargs" cannot set "{name}". Remove it.')
        lines.append(f"{{% set {name} = row_options['{name}'] %}}\n")
    return "".join(sorted(lines))
