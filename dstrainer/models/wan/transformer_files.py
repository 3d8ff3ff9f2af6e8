"""Wan's transformer in one of Wan-AI's folders, or in a single file."""

import math
from dataclasses import dataclass
from typing import Any

from dstrainer.checkpoint.formats.hf_files import CONFIG
from dstrainer.checkpoint.formats.wan_names import BESIDE_TRANSFORMER, in_diffusers_names
from dstrainer.checkpoint.weights import StoredTensor
from dstrainer.errors import UserError
from dstrainer.models.wan.converted import Converted, Shapes, count_numbered

TRANSFORMER_CLASS = "WanTransformer3DModel"
# Of every published Wan. No tensor's shape shows it.
HEAD_WIDTH = 128

_IMAGE_EMBEDDER = "condition_embedder.image_embedder"


@dataclass(frozen=True)
class TransformerFiles(Converted):
    head_width: int = HEAD_WIDTH
    description = "a Wan transformer"
    other_models = BESIDE_TRANSFORMER

    def translate(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        return in_diffusers_names(tensors)

    def config_for(self, shapes: Shapes) -> dict[str, Any]:
        if any(name.startswith("vace_") for name in shapes):
            raise UserError(f"{self} is a VACE model, whose control blocks are not supported. Give a plain Wan.")
        width, in_channels, *patch_size = shapes["patch_embedding.weight"]
        heads = self._heads(width)
        config = {
            "_class_name": TRANSFORMER_CLASS,
            "patch_size": patch_size,
            "num_attention_heads": heads,
            "attention_head_dim": width // heads,
            "in_channels": in_channels,
            "out_channels": shapes["proj_out.weight"][0] // math.prod(patch_size),
            "text_dim": shapes["condition_embedder.text_embedder.linear_1.weight"][1],
            "freq_dim": shapes["condition_embedder.time_embedder.linear_1.weight"][1],
            "ffn_dim": shapes["blocks.0.ffn.net.0.proj.weight"][0],
            "num_layers": count_numbered(shapes, r"blocks\.(\d+)\."),
        }
        if f"{_IMAGE_EMBEDDER}.norm1.weight" in shapes:
            config["image_dim"] = shapes[f"{_IMAGE_EMBEDDER}.norm1.weight"][0]
            config["added_kv_proj_dim"] = width
        if f"{_IMAGE_EMBEDDER}.pos_embed" in shapes:
            config["pos_embed_seq_len"] = shapes[f"{_IMAGE_EMBEDDER}.pos_embed"][1]
        return config

    def _heads(self, width: int) -> int:
        stated = {} if self.local_file() else self.read_json(CONFIG)
        heads = stated.get("num_heads")
        if isinstance(heads, int) and heads > 0 and width % heads == 0:
            return heads
        if heads is not None or width % self.head_width:
            raise UserError(
                f"{self} is {width} wide, which is no whole number of heads. "
                f"Give a folder whose {CONFIG} has the right num_heads."
            )
        return width // self.head_width
