"""What ComfyUI makes of a file, written from its comfy/lora.py and comfy/weight_adapter/lora.py.

The tensors' names are those of Wan-AI's files, and diffusers' converter pairs them with its own.
"""

from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

_FACTORS = (("lora_up.weight", "lora_down.weight"), ("lora_B.weight", "lora_A.weight"))


def with_lora(model, lora):
    """The model's tensors after ComfyUI's LoRA loader, at strength 1. Fails if that would pass over a key."""
    model = dict(model)
    unused = dict(lora)
    for stem, name in _names_by_stem(model).items():
        alpha = unused.pop(f"{stem}.alpha", None)
        for up_ending, down_ending in _FACTORS:
            if f"{stem}.{up_ending}" in unused:
                up = unused.pop(f"{stem}.{up_ending}").float().flatten(1)
                down = unused.pop(f"{stem}.{down_ending}").float().flatten(1)
                scale = 1 if alpha is None else alpha.item() / len(down)
                model[name] = model[name] + scale * (up @ down).view_as(model[name])
        for ending, target in ((".diff", name), (".diff_b", name.removesuffix("weight") + "bias")):
            if stem + ending in unused:
                model[target] = model[target] + unused.pop(stem + ending).view(model[target].shape)
    assert not unused, f"lora key not loaded: {list(unused)}"
    return model


def _names_by_stem(model):
    names = {}
    for name in model:
        module = name.removesuffix(".weight")
        names[f"diffusion_model.{module}"] = name
        if module != name:
            names["lora_unet_" + module.replace(".", "_")] = name
    return names


def wan_ai_names(*, takes_image=False):
    """Every tensor of a Wan of two blocks."""
    layers = ["patch_embedding", "time_projection.1", "head.head"]
    layers += [f"{kind}_embedding.{number}" for kind in ("text", "time") for number in (0, 2)]
    names = ["head.modulation"]
    if takes_image:
        layers += [f"img_emb.proj.{number}" for number in (0, 1, 3, 4)]
    for block in ("blocks.0", "blocks.1"):
        layers += [f"{block}.ffn.0", f"{block}.ffn.2", f"{block}.norm3"]
        names.append(f"{block}.modulation")
        for attention in (f"{block}.self_attn", f"{block}.cross_attn"):
            layers += [f"{attention}.{letter}" for letter in "qkvo"]
            names += [f"{attention}.norm_q.weight", f"{attention}.norm_k.weight"]
        if takes_image:
            layers += [f"{block}.cross_attn.k_img", f"{block}.cross_attn.v_img"]
            names.append(f"{block}.cross_attn.norm_k_img.weight")
    return names + [f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")]


def under_wan_ai_names(weights):
    """A Wan's tensors, given under diffusers' names."""
    names = wan_ai_names(takes_image=any("image_embedder" in name for name in weights))
    originals = convert_wan_transformer_to_diffusers({name: name for name in names})
    assert originals.keys() == weights.keys()
    return {originals[name]: tensor for name, tensor in weights.items()}
