"""The models that ComfyUI shares with dstrainer, and what its files call their tensors."""

from collections.abc import Collection
from dataclasses import dataclass

from dstrainer.checkpoint.formats import wan_names
from dstrainer.checkpoint.formats.renaming import Renaming

LORA_PREFIX = "diffusion_model."
# What the names in a whole model's file may begin with.
MODEL_PREFIXES = ("", "model.diffusion_model.", "diffusion_model.", "net.")


@dataclass(frozen=True)
class ComfyModel:
    name: str
    # Those that its config.json may name: diffusers', and our subclasses of it.
    classes: tuple[str, ...]
    # From diffusers' names. It covers every tensor that ComfyUI's model has.
    renaming: Renaming
    # The one of MODEL_PREFIXES that its published files have.
    prefix: str = ""
    # Found in the names of what its published files hold, and no model reads.
    unused: tuple[str, ...] = ()


def _unchanged(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_COSMOS_ATTENTION = {
    "to_q": "q_proj",
    "to_k": "k_proj",
    "to_v": "v_proj",
    "to_out.0": "output_proj",
    "norm_q": "q_norm",
    "norm_k": "k_norm",
}
_COSMOS = Renaming(
    outside_blocks={
        "patch_embed.proj": "x_embedder.proj.1",
        "time_embed.t_embedder": "t_embedder.1",
        "time_embed.norm": "t_embedding_norm",
        "norm_out.linear_1": "final_layer.adaln_modulation.1",
        "norm_out.linear_2": "final_layer.adaln_modulation.2",
        "proj_out": "final_layer.linear",
    },
    block_lists={"transformer_blocks": "blocks"},
    inside_block={
        **{f"attn1.{name}": f"self_attn.{original}" for name, original in _COSMOS_ATTENTION.items()},
        **{f"attn2.{name}": f"cross_attn.{original}" for name, original in _COSMOS_ATTENTION.items()},
        "ff.net.0.proj": "mlp.layer1",
        "ff.net.2": "mlp.layer2",
        "norm1.linear_1": "adaln_modulation_self_attn.1",
        "norm1.linear_2": "adaln_modulation_self_attn.2",
        "norm2.linear_1": "adaln_modulation_cross_attn.1",
        "norm2.linear_2": "adaln_modulation_cross_attn.2",
        "norm3.linear_1": "adaln_modulation_mlp.1",
        "norm3.linear_2": "adaln_modulation_mlp.2",
    },
)
# Counters of its training, rotary tables, and Transformer Engine's state.
_COSMOS_UNUSED = ("accum_", "pos_embedder.seq", "pos_embedder.dim_", "._extra_state")
_QWEN_IMAGE = Renaming(
    outside_blocks=_unchanged("img_in", "txt_in", "txt_norm", "time_text_embed", "norm_out", "proj_out"),
    block_lists=_unchanged("transformer_blocks"),
    inside_block=_unchanged("attn", "img_mod", "txt_mod", "img_mlp", "txt_mlp"),
)
MODELS = (
    ComfyModel(
        "Wan",
        ("WanTransformer3DModel", "DistilledWan", "TwoStreamWan"),
        wan_names.TO_ORIGINAL,
        unused=("norm_added_q",),
    ),
    ComfyModel("Cosmos-Predict2", ("CosmosTransformer3DModel",), _COSMOS, prefix="net.", unused=_COSMOS_UNUSED),
    ComfyModel("Qwen-Image", ("QwenImageTransformer2DModel",), _QWEN_IMAGE),
)


def model_of(classes: Collection[str]) -> ComfyModel | None:
    """The model that has one of these classes."""
    for model in MODELS:
        if any(name in classes for name in model.classes):
            return model
    return None


def lora_stems(module: str) -> tuple[str, str]:
    """The two ways in which a LoRA's names for a module may begin. `module` is in ComfyUI's spelling."""
    return LORA_PREFIX + module, "lora_unet_" + module.replace(".", "_")


def split_for_diff(tensor: str) -> tuple[str, str]:
    """What a LoRA's name for the change of a whole tensor is made of: a module for `lora_stems`, and an ending."""
    module, _, own = tensor.rpartition(".")
    if own == "weight":
        return module, ".diff"
    if own == "bias":
        return module, ".diff_b"
    return tensor, ".diff"
