"""Find out, without its weights, whether a transformers model keeps packed rows apart.

transformers takes positions that restart as row boundaries, and masks attention across them. That is enough only if
the model hands its positions to the mask, and if attention is all that carries anything from one token to another.
benchmarks/row_isolation.py compares these verdicts with what the models compute.
"""

from typing import Any, NoReturn
from unittest import mock

import torch
from torch import nn
from transformers import PreTrainedModel, masking_utils

# Other kinds of layer carry a state along the sequence, or count positions from the start of the block.
_ISOLATING_LAYERS = {"full_attention", "sliding_attention"}
# Nothing in their structure shows it.
_READ_NEIGHBOURING_TOKENS = ("blt",)


class _BoundariesSought(Exception):
    """Ends a forward pass as soon as transformers looks for the rows."""


def why_not_isolated(model: Any) -> str | None:
    """The reason why rows would affect each other, or None if they would not. `model` is on the meta device."""
    name = type(model).__name__
    decoder = model.get_decoder()
    config = model.config.get_text_config()
    has_convolutions = any(isinstance(module, nn.Conv1d) for module in decoder.modules())
    if has_convolutions or getattr(model, "_is_stateful", False):
        return f"{name} has recurrent or convolutional layers, which carry one row into the next."
    if other_layers := set(getattr(config, "layer_types", None) or ()) - _ISOLATING_LAYERS:
        return f"{name} has layers of the type {min(other_layers)}, which do not start anew with each row."
    if any(_has_offset_positions(path, module) for path, module in decoder.named_modules()):
        return f"{name} does not count positions from 0."
    if config.model_type in _READ_NEIGHBOURING_TOKENS:
        return f"{name} embeds each token together with those before it."
    # Flash attention takes no mask, and needs the boundaries passed down to it.
    passes_boundaries = not uses_flash_attention(model) or model.is_backend_compatible()
    if not (passes_boundaries and _masks_by_positions(model)):
        return f"{name} cannot mask attention between rows."
    return None


def uses_flash_attention(model: Any) -> bool:
    return "flash" in (model.config.get_text_config()._attn_implementation or "")


def _has_offset_positions(path: str, module: nn.Module) -> bool:
    """RoBERTa's start after the index of its padding token."""
    return "position" in path and isinstance(module, nn.Embedding) and module.padding_idx is not None


def _masks_by_positions(model: Any) -> bool:
    def stop(position_ids: torch.Tensor) -> NoReturn:
        raise _BoundariesSought

    positions = torch.tensor([[0, 1, 0, 1]], device="meta")
    try:
        with (
            mock.patch.object(masking_utils, "find_packed_sequence_indices", stop),
            # It reads the ids.
            mock.patch.object(PreTrainedModel, "warn_if_padding_and_no_attention_mask"),
        ):
            model(input_ids=positions, position_ids=positions, use_cache=False)
    except Exception as error:  # A model that gets further may need values, which the meta device lacks.
        return isinstance(error, _BoundariesSought)
    return False
