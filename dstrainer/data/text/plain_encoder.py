"""Call a tokenizer on strings that already hold whatever special tokens they need."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class PlainEncoder:
    """Adds no BOS or EOS. `options` are those of the tokenizer's call."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer

    def call(self, texts: list[str], **options: bool) -> Any:
        return self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False, **options)

    def ids(self, texts: list[str], **options: bool) -> list[list[int]]:
        return self.call(texts, **options)["input_ids"] if texts else []

    def continuations(self, texts: list[str], **options: bool) -> list[list[int]]:
        """Ids for texts that follow other tokens. On their own, SentencePiece would put a space before each."""
        newline, *encoded = self.ids(["\n"] + ["\n" + text for text in texts], **options)
        result = []
        for text, ids in zip(texts, encoded, strict=True):
            if ids[: len(newline)] == newline:
                result.append(ids[len(newline) :])
            else:
                # The line feed merged with the text's start.
                result.append(self.ids([text], **options)[0])
        return result
