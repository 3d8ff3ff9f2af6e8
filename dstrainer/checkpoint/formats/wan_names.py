"""The Wan transformer's tensors and modules under Wan-AI's names, which ComfyUI uses too, and under diffusers'.

Both spellings have a `blocks.N.norm2` and a `blocks.N.norm3`, the other way round. So a name must be translated once
only, and only if it is known to be in the other spelling.
"""

from typing import TypeVar

from dstrainer.checkpoint.formats.renaming import Renaming

_ATTENTION = {
    "q": "to_q",
    "k": "to_k",
    "v": "to_v",
    "o": "to_out.0",
    "norm_q": "norm_q",
    "norm_k": "norm_k",
    "k_img": "add_k_proj",
    "v_img": "add_v_proj",
    "norm_k_img": "norm_added_k",
    "norm_added_q": "norm_added_q",
}
_TO_DIFFUSERS = Renaming(
    outside_blocks={
        "patch_embedding": "patch_embedding",
        "time_embedding.0": "condition_embedder.time_embedder.linear_1",
        "time_embedding.2": "condition_embedder.time_embedder.linear_2",
        "time_projection.1": "condition_embedder.time_proj",
        "text_embedding.0": "condition_embedder.text_embedder.linear_1",
        "text_embedding.2": "condition_embedder.text_embedder.linear_2",
        "img_emb.proj.0": "condition_embedder.image_embedder.norm1",
        "img_emb.proj.1": "condition_embedder.image_embedder.ff.net.0.proj",
        "img_emb.proj.3": "condition_embedder.image_embedder.ff.net.2",
        "img_emb.proj.4": "condition_embedder.image_embedder.norm2",
        "img_emb.emb_pos": "condition_embedder.image_embedder.pos_embed",
        "head.head": "proj_out",
        "head.modulation": "scale_shift_table",
    },
    block_lists={"blocks": "blocks"},
    inside_block={
        **{f"self_attn.{original}": f"attn1.{name}" for original, name in _ATTENTION.items()},
        **{f"cross_attn.{original}": f"attn2.{name}" for original, name in _ATTENTION.items()},
        "ffn.0": "ffn.net.0.proj",
        "ffn.2": "ffn.net.2",
        "norm2": "norm3",
        "norm3": "norm2",
        "modulation": "scale_shift_table",
    },
)
TO_ORIGINAL = _TO_DIFFUSERS.inverse()

# The beginnings of the other models' names in an all-in-one checkpoint.
BESIDE_TRANSFORMER = ("vae.", "text_encoders.")
# The folders of A14B's experts in a pipeline of diffusers.
PIPELINE_EXPERTS = {"high": "transformer", "low": "transformer_2"}
_PREFIXES = ("model.diffusion_model.", "diffusion_model.")

_Tensor = TypeVar("_Tensor")


def in_diffusers_names(tensors: dict[str, _Tensor]) -> dict[str, _Tensor]:
    """The tensors of a transformer's file, however that spells them."""
    for prefix in _PREFIXES:
        if f"{prefix}patch_embedding.weight" in tensors:
            tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    # A file may have diffusers' names already, and translating those would swap two norms.
    if "head.modulation" in tensors:
        tensors = {diffusers_name(name): tensor for name, tensor in tensors.items()}
    return tensors


def diffusers_name(wan_name: str) -> str:
    """What diffusers calls a tensor or module of Wan-AI's. A name that Wan does not have stays as it is."""
    return _TO_DIFFUSERS.apply(wan_name)
