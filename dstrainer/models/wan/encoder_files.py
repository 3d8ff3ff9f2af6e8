"""Wan's UMT5 and CLIP in single files, presented as transformers has them."""

import math
from dataclasses import dataclass, replace
from typing import Any

from dstrainer.checkpoint.formats.renaming import Renaming
from dstrainer.checkpoint.weights import StoredTensor
from dstrainer.models.wan.converted import Converted, Shapes, count_numbered

_UMT5_NAMES = Renaming(
    outside_blocks={
        "token_embedding": "shared",
        "encoder.embed_tokens": "shared",
        "norm": "encoder.final_layer_norm",
    },
    block_lists={"blocks": "encoder.block"},
    inside_block={
        "norm1": "layer.0.layer_norm",
        "attn": "layer.0.SelfAttention",
        "pos_embedding.embedding": "layer.0.SelfAttention.relative_attention_bias",
        "norm2": "layer.1.layer_norm",
        "ffn.gate.0": "layer.1.DenseReluDense.wi_0",
        "ffn.fc1": "layer.1.DenseReluDense.wi_1",
        "ffn.fc2": "layer.1.DenseReluDense.wo",
    },
)

_CLIP_NAMES = Renaming(
    outside_blocks={
        "patch_embedding": "embeddings.patch_embedding",
        "cls_embedding": "embeddings.class_embedding",
        "pos_embedding": "embeddings.position_embedding.weight",
        "pre_norm": "pre_layrnorm",
        "post_norm": "post_layernorm",
    },
    block_lists={"transformer": "encoder.layers"},
    inside_block={
        "norm1": "layer_norm1",
        "attn.to_qkv": "self_attn.to_qkv",
        "attn.proj": "self_attn.out_proj",
        "norm2": "layer_norm2",
        "mlp.0": "mlp.fc1",
        "mlp.2": "mlp.fc2",
    },
)
# Of ViT-H. No tensor's shape shows it.
_CLIP_HEADS = 16


@dataclass(frozen=True)
class TextEncoderFiles(Converted):
    """Under Wan-AI's names, or under transformers', as ComfyUI has it."""

    description = "Wan's text encoder, UMT5"
    # ComfyUI keeps the tokenizer in a tensor.
    other_models = ("spiece_model",)

    def translate(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        return {_UMT5_NAMES.apply(name): tensor for name, tensor in tensors.items()}

    def config_for(self, shapes: Shapes) -> dict[str, Any]:
        vocab_size, width = shapes["shared.weight"]
        layers = count_numbered(shapes, r"encoder\.block\.(\d+)\.")
        # Plain T5 has this bias in its first block only.
        last_block = f"encoder.block.{layers - 1}.layer"
        buckets, heads = shapes[f"{last_block}.0.SelfAttention.relative_attention_bias.weight"]
        return {
            "model_type": "umt5",
            "vocab_size": vocab_size,
            "d_model": width,
            "d_kv": shapes[f"{last_block}.0.SelfAttention.q.weight"][0] // heads,
            "d_ff": shapes[f"{last_block}.1.DenseReluDense.wi_0.weight"][0],
            "num_layers": layers,
            "num_heads": heads,
            "relative_attention_num_buckets": buckets,
            "feed_forward_proj": "gated-gelu",
        }


@dataclass(frozen=True)
class ImageEncoderFiles(Converted):
    """Wan uses the hidden states of the vision half, so the text half and the projection are left out."""

    description = "Wan's image encoder, CLIP"
    other_models = ("textual.", "log_scale", "visual.head")

    def translate(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        translated: dict[str, StoredTensor] = {}
        for name, tensor in tensors.items():
            translated |= _as_in_transformers(_CLIP_NAMES.apply(name.removeprefix("visual.")), tensor)
        return translated

    def config_for(self, shapes: Shapes) -> dict[str, Any]:
        width, _, patch_size, _ = shapes["embeddings.patch_embedding.weight"]
        # The class token has a position too.
        patches = shapes["embeddings.position_embedding.weight"][0] - 1
        return {
            "model_type": "clip_vision_model",
            "hidden_size": width,
            "intermediate_size": shapes["encoder.layers.0.mlp.fc1.weight"][0],
            "num_hidden_layers": count_numbered(shapes, r"encoder\.layers\.(\d+)\."),
            "num_attention_heads": _CLIP_HEADS,
            "image_size": math.isqrt(patches) * patch_size,
            "patch_size": patch_size,
            "hidden_act": "gelu",
        }


def _as_in_transformers(name: str, tensor: StoredTensor) -> dict[str, StoredTensor]:
    """Split CLIP's joined projections, and drop the batch dimension of its embeddings."""
    if ".to_qkv." in name:
        rows = tensor.shape[0] // 3
        parts = {}
        for index, part in enumerate(("q_proj", "k_proj", "v_proj")):
            parts[name.replace("to_qkv", part)] = tensor.rows(index * rows, (index + 1) * rows)
        return parts
    if name == "embeddings.class_embedding":
        return {name: replace(tensor, shape=tensor.shape[2:])}
    if name == "embeddings.position_embedding.weight":
        return {name: replace(tensor, shape=tensor.shape[1:])}
    return {name: tensor}
