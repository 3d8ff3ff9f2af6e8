"""The tokens that a run trains with, and how a model follows when --task.chat_template has changed them."""

import logging
from typing import Any

import torch

from dstrainer.api.task import BuildContext
from dstrainer.data.text.chat.encoder import ChatEncoder
from dstrainer.data.text.records import RowError
from dstrainer.models.causal_lm import PretrainedLM
from dstrainer.models.chat_template import adopt_template

logger = logging.getLogger(__name__)

# Tensor cores need aligned sides.
_ROW_MULTIPLE = 64
_ROWS_AT_ONCE = 4096


class Vocabulary:
    """The model's tokenizer and stop tokens, after it has adopted the chat template that is named, if any."""

    def __init__(self, pretrained: PretrainedLM, chat_template: str | None) -> None:
        self.tokenizer = pretrained.tokenizer
        self.size: int = pretrained.config.get_text_config().vocab_size
        self.stop_ids = pretrained.stop_token_ids
        self.new_tokens: list[str] = []
        self._is_changed = chat_template is not None
        if chat_template is not None:
            adoption = adopt_template(self.tokenizer, chat_template)
            self.size = _grown_size(self.size, self.tokenizer)
            self.stop_ids = list(dict.fromkeys(adoption.stop_ids + self.stop_ids))
            self.new_tokens = adoption.new_tokens

    def fit_model(self, model: Any, context: BuildContext) -> None:
        """Grow the embeddings, and record the stop tokens where transformers, vLLM and llama.cpp look for them."""
        if not self._is_changed:
            return
        _grow_embeddings(model, self.size, context)
        for config in (model.config, model.config.get_text_config()):
            for name in ("bos_token_id", "eos_token_id"):
                if hasattr(config, name) and getattr(self.tokenizer, name) is not None:
                    setattr(config, name, getattr(self.tokenizer, name))
        _set_stop_ids(model, self.stop_ids)

    def stop_at_end_of_turn(self, model: Any) -> None:
        """For a run on chats. A base model has a template, but often does not stop at its end-of-turn token."""
        try:
            taught = ChatEncoder(self.tokenizer, self.stop_ids).template_stop_ids()
        except RowError:
            # The template takes the run's chats, but not the short one that would show its stop tokens.
            return
        if lacking := [each for each in taught if each not in self.stop_ids]:
            names = ", ".join(self.tokenizer.convert_ids_to_tokens(lacking))
            logger.info("The run teaches the model to stop at %s, which its generation config now lists.", names)
            _set_stop_ids(model, lacking + self.stop_ids)


def _set_stop_ids(model: Any, stop_ids: list[int]) -> None:
    if stop_ids and getattr(model, "generation_config", None) is not None:
        model.generation_config.eos_token_id = stop_ids


def _grown_size(vocab_size: int, tokenizer: Any) -> int:
    """The rows that the embedding needs. Many models have some to spare."""
    needed = max(tokenizer.get_vocab().values()) + 1
    if needed <= vocab_size:
        return vocab_size
    return -(-needed // _ROW_MULTIPLE) * _ROW_MULTIPLE


def _grow_embeddings(model: Any, size: int, context: BuildContext) -> None:
    """New rows start as the mean of the old ones, so that no new token outweighs the tokens that the model predicts."""
    old_size = model.config.get_text_config().vocab_size
    if size == old_size:
        return
    # transformers' own mean has noise, which would differ between the ZeRO stages.
    model.resize_token_embeddings(size, mean_resizing=False)
    if context.shapes_only:
        return
    layers = torch.nn.ModuleList([model.get_input_embeddings(), model.get_output_embeddings()])
    for parameter in layers.parameters():
        with context.gathered([parameter]), torch.no_grad():
            if parameter.shape[:1] == (size,):
                total = sum(rows.float().sum(0) for rows in parameter[:old_size].split(_ROWS_AT_ONCE))
                parameter[old_size:] = total / old_size


def embedding_names(model: Any) -> list[str]:
    """The names of the embedding and the head, as peft's `modules_to_save` takes them."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return [name for name, module in model.named_modules() if module in layers]
