"""Find the tensors of a model's files that its transformers class has no place for.

transformers' own report leaves out those that a class is known to drop, and is empty under ZeRO-3.
"""

import re
from pathlib import Path
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict

# Masks and tables that older releases stored, and that the config gives again.
_RECOMPUTED = re.compile(r"(inv_freq|position_ids|masked_bias|causal_mask|(attn|attention)\.bias)$")
# The parts of a quantized weight, which loading has multiplied out.
_QUANTIZED_PART = re.compile(r"_(blocks|packed|scales?|scale_inv|zero_point|shape|g_idx)$")


def dropped_tensors(model: Any, files: list[Path], *, was_dequantized: bool) -> list[str]:
    """The stored names that transformers' renaming does not turn into a name of the loaded model."""
    transforms = get_model_conversion_mapping(model, hf_quantizer=getattr(model, "hf_quantizer", None))
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    loaded = model.state_dict()
    dropped = []
    for file in files:
        for stored in load_state_dict(file, map_location="meta"):
            if _RECOMPUTED.search(stored) or (was_dequantized and _QUANTIZED_PART.search(stored)):
                continue
            renamed, _ = rename_source_key(stored, renamings, converters, model.base_model_prefix, loaded)
            if renamed not in loaded and stored not in loaded:
                dropped.append(stored)
    return sorted(dropped)
