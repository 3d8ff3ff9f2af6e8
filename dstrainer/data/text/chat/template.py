"""Run a chat template through transformers, as inference does."""

import inspect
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
        self._with_fixed_clock = FIXED_CLOCK + source if "strftime_now" in source else source
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self.added_token = re.compile(any_of(added))
        self._parameters = {"self", "conversations", *inspect.signature(tokenizer.apply_chat_template).parameters}

    def render(self, messages: list[Message], tools: Tools, options: Options, *, prompt: bool = False) -> str:
        assignments, variables = self._as_variables(options)
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=prompt,
                chat_template=assignments + self._with_fixed_clock,
                **variables,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise RowError(
                f"the model's chat template refuses these messages ({error}). Change the row, or {USE_OTHER_TEMPLATE}."
            ) from None
        if _ESCAPED_MARK in text and "\\" + _ESCAPED_MARK not in repr([messages, tools, options, self.source]):
            # The template printed a marked string as Python or as ASCII JSON.
            text = text.replace(_ESCAPED_MARK, QUOTE_MARK)
        return str(text)

    def _as_variables(self, options: Options) -> tuple[str, Options]:
        """The options as keywords. One named as a parameter of transformers is renamed, and Jinja names it back."""
        assignments = ""
        variables = {}
        for name, value in options.items():
            if name in _SET_BY_THE_ROW:
                raise RowError(f'"chat_template_kwargs" cannot set "{name}". Remove it.')
            if name in self._parameters:
                assignments += f"{{% set {name} = option_{name} %}}\n"
                name = f"option_{name}"
            variables[name] = value
        return assignments, variables
