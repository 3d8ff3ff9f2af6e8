"""Tiny Wan models in each published layout: diffusers' pipelines, Wan-AI's folders and ComfyUI's single files.

The foreign names are spelt here after Wan-AI's modules, without dstrainer's tables. All layouts of a model hold the
same values, which bf16 and scaled fp8 store exactly.
"""

import json
import re
import shutil

import diffusers
import torch
import transformers
from safetensors.torch import save_file
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil

from dstrainer.models.wan.vae_files import _CONFIG_2_2

WIDTH = 32
_WITH_CLIP = {"in_channels": 36, "image_dim": WIDTH, "added_kv_proj_dim": 64}
# Each model's changes to the transformer, and to the pipeline.
MODELS = {
    "t2v": ({}, {}),
    "i2v": (_WITH_CLIP, {}),
    "flf2v": (_WITH_CLIP | {"pos_embed_seq_len": 10}, {}),
    "5b": ({"in_channels": 48, "out_channels": 48}, {"expand_timesteps": True}),
    "a14b": ({}, {"boundary_ratio": 0.875}),
    "a14b-i2v": ({"in_channels": 36}, {"boundary_ratio": 0.9}),
}
EXPERTS = {"high": "transformer", "low": "transformer_2"}
_FP8 = torch.float8_e4m3fn


def tiny_pipeline(model, tokenizer_folder):
    changes, options = MODELS[model]
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    config = transformers.UMT5Config(
        vocab_size=len(tokenizer), d_model=WIDTH, d_kv=8, d_ff=48, num_layers=2, num_heads=2
    )
    parts = {
        "tokenizer": tokenizer,
        "text_encoder": _storable(transformers.UMT5EncoderModel(config)),
        "vae": _vae(_CONFIG_2_2 | {"z_dim": 48, "decoder_base_dim": 8} if model == "5b" else {}),
        "transformer": tiny_transformer(**changes),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(),
    }
    if "boundary_ratio" in options:
        parts["transformer_2"] = tiny_transformer(**changes)
    if "image_dim" in changes:
        sizes = {"hidden_size": WIDTH, "intermediate_size": 48, "image_size": 16, "patch_size": 8}
        clip = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=3, num_attention_heads=16, hidden_act="gelu")
        parts["image_encoder"] = _storable(transformers.CLIPVisionModel(clip))
        parts["image_processor"] = CLIPImageProcessorPil(size={"height": 16, "width": 16}, do_center_crop=False)
    pipeline_class = diffusers.WanPipeline if model in ("t2v", "a14b") else diffusers.WanImageToVideoPipeline
    return pipeline_class(**parts, **options)


def tiny_transformer(**changes):
    sizes = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 32, "ffn_dim": 96, "freq_dim": 16}
    return _storable(diffusers.WanTransformer3DModel(**sizes | changes, text_dim=WIDTH))


@torch.no_grad()
def _vae(options):
    """Single files state no latent statistics, so its latents are given the published ones."""
    vae = _storable(diffusers.AutoencoderKLWan(base_dim=4, **options))
    latents = vae.encode(torch.rand(2, 3, 1, 4, 4).repeat_interleave(8, 3).repeat_interleave(8, 4) * 2 - 1)
    by_channel = latents.latent_dist.mode().transpose(0, 1).flatten(1)
    factors = torch.tensor(vae.config.latents_std) / by_channel.std(1)
    weight, bias = (each[: vae.config.z_dim] for each in (vae.quant_conv.weight, vae.quant_conv.bias))
    weight *= factors.view(-1, 1, 1, 1, 1)
    bias.copy_((bias - by_channel.mean(1)) * factors + torch.tensor(vae.config.latents_mean))
    return vae


@torch.no_grad()
def _storable(model):
    """Make all tensors differ, even the norms', and round them to what every layout can hold."""
    for parameter in model.parameters():
        parameter.copy_((parameter + 0.02 * torch.randn_like(parameter)).bfloat16())
        if parameter.dim() == 2:
            codes, scale = _in_fp8(parameter)
            parameter.copy_(codes.float() * scale)
    return model.eval()


def _in_fp8(weight):
    scale = 2 ** (weight.abs().max() / torch.finfo(_FP8).max).log2().ceil()
    return (weight / scale).to(_FP8), scale


def _renamed(state, rules):
    """Apply the first rule that fits each name."""
    renamed = {}
    for name, tensor in state.items():
        pattern, replacement = next((rule for rule in rules if re.search(rule[0], name)), ("^", ""))
        renamed[re.sub(pattern, replacement, name, count=1)] = tensor.clone()
    assert len(renamed) == len(state)
    return renamed


def transformer_tensors(transformer):
    """As Wan-AI's WanModel names them."""
    embedder = "condition_embedder"
    rules = [
        (rf"{embedder}\.(time|text)_embedder\.linear_1", r"\1_embedding.0"),
        (rf"{embedder}\.(time|text)_embedder\.linear_2", r"\1_embedding.2"),
        (rf"{embedder}\.time_proj", "time_projection.1"),
        (r".*image_embedder\.norm1", "img_emb.proj.0"),
        (r".*image_embedder\.ff\.net\.0\.proj", "img_emb.proj.1"),
        (r".*image_embedder\.ff\.net\.2", "img_emb.proj.3"),
        (r".*image_embedder\.norm2", "img_emb.proj.4"),
        (r".*image_embedder\.pos_embed", "img_emb.emb_pos"),
        (r"^proj_out", "head.head"),
        (r"^scale_shift_table", "head.modulation"),
        (r"scale_shift_table", "modulation"),
        (r"to_out\.0", "o"),
        (r"to_([qkv])", r"\1"),
        (r"add_([kv])_proj", r"\1_img"),
        (r"norm_added_k", "norm_k_img"),
        (r"ffn\.net\.(\d)(\.proj)?", r"ffn.\1"),
        (r"\.norm2\.", ".norm3."),
    ]
    return _renamed(_renamed(transformer.state_dict(), rules), [("attn1", "self_attn"), ("attn2", "cross_attn")])


def vae_tensors(vae):
    """As Wan-AI's WanVAE_ names them, in the release that the VAE is of."""
    blocks = vae.config.num_res_blocks
    if vae.config.is_residual:
        levels = [
            (r"(down|up)_blocks\.(\d)\.resnets", r"\1samples.\2.\1samples"),
            (r"down_blocks\.(\d)\.downsampler", rf"downsamples.\1.downsamples.{blocks}"),
            (r"up_blocks\.(\d)\.upsampler", rf"upsamples.\1.upsamples.{blocks + 1}"),
        ]
    else:
        layers = [*(f"resnets.{number}" for number in range(blocks + 1)), "upsamplers.0"]
        in_order = [f"up_blocks.{level}.{layer}" for level in range(4) for layer in layers]
        levels = [("down_blocks", "downsamples"), *((old, f"upsamples.{new}") for new, old in enumerate(in_order))]
    outer = [
        *levels,
        (r"mid_block\.resnets\.0", "middle.0"),
        (r"mid_block\.attentions\.0", "middle.1"),
        (r"mid_block\.resnets\.1", "middle.2"),
        ("conv_in", "conv1"),
        ("norm_out", "head.0"),
        ("conv_out", "head.2"),
        ("^quant_conv", "conv1"),
        ("^post_quant_conv", "conv2"),
    ]
    inner = {"norm1": "residual.0", "conv1": "residual.2", "norm2": "residual.3", "conv2": "residual.6"}
    return _renamed(_renamed(vae.state_dict(), [*inner.items(), ("conv_shortcut", "shortcut")]), outer)


def _t5_tensors(encoder):
    """As Wan-AI's T5Encoder names them."""
    rules = [
        ("shared", "token_embedding"),
        (r"encoder\.final_layer_norm", "norm"),
        (r"layer\.0\.SelfAttention\.relative_attention_bias", "pos_embedding.embedding"),
        (r"layer\.0\.SelfAttention", "attn"),
        (r"layer\.0\.layer_norm", "norm1"),
        (r"layer\.1\.layer_norm", "norm2"),
        (r"layer\.1\.DenseReluDense\.wi_0", "ffn.gate.0"),
        (r"layer\.1\.DenseReluDense\.wi_1", "ffn.fc1"),
        (r"layer\.1\.DenseReluDense\.wo", "ffn.fc2"),
    ]
    return _renamed(_renamed(_untied(encoder), rules), [(r"encoder\.block", "blocks")])


def _untied(text_encoder):
    return {name: tensor for name, tensor in text_encoder.state_dict().items() if "embed_tokens" not in name}


def _clip_tensors(encoder):
    """As Wan-AI's XLMRobertaCLIP names them."""
    state = {name.removeprefix("vision_model."): tensor for name, tensor in encoder.state_dict().items()}
    for name in [name for name in state if "q_proj" in name]:
        parts = [state.pop(name.replace("q_proj", part)) for part in ("q_proj", "k_proj", "v_proj")]
        state[name.replace("self_attn.q_proj", "attn.to_qkv")] = torch.cat(parts)
    state["cls_embedding"] = state.pop("embeddings.class_embedding")[None, None]
    state["pos_embedding"] = state.pop("embeddings.position_embedding.weight")[None]
    state["head"] = torch.ones(WIDTH, 8)
    rules = [
        (r"embeddings\.", ""),
        ("pre_layrnorm", "pre_norm"),
        ("post_layernorm", "post_norm"),
        (r"self_attn\.out_proj", "attn.proj"),
        ("layer_norm", "norm"),
        ("fc1", "0"),
        ("fc2", "2"),
    ]
    visual = _renamed(_renamed(state, rules), [(r"encoder\.layers", "visual.transformer"), ("^", "visual.")])
    return visual | {"log_scale": torch.tensor(2.0), "textual.token_embedding.weight": torch.ones(4, 8)}


def _experts_of(pipeline):
    """By expert, or by None for the only transformer."""
    if pipeline.transformer_2 is None:
        return {None: pipeline.transformer}
    return {expert: getattr(pipeline, part) for expert, part in EXPERTS.items()}


def _cast(tensors, dtype):
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}


def write_wan_ai(pipeline, folder):
    """A folder as Wan-AI publishes it, with each transformer in two shards."""
    pipeline.tokenizer.save_pretrained(folder / "google" / "umt5-xxl")
    torch.save(_cast(_t5_tensors(pipeline.text_encoder), torch.bfloat16), folder / "models_t5_umt5-xxl-enc-bf16.pth")
    torch.save(vae_tensors(pipeline.vae), folder / f"Wan2.{2 if pipeline.vae.config.is_residual else 1}_VAE.pth")
    if clip := getattr(pipeline, "image_encoder", None):
        torch.save(_clip_tensors(clip), folder / "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth")
    for expert, transformer in _experts_of(pipeline).items():
        own = folder / f"{expert}_noise_model" if expert else folder
        own.mkdir(exist_ok=True)
        config = transformer.config
        sizes = {"num_heads": config.num_attention_heads, "in_dim": config.in_channels, "out_dim": config.out_channels}
        (own / "config.json").write_text(
            json.dumps({"_class_name": "WanModel", "_diffusers_version": "0.30.0"} | sizes)
        )
        tensors = transformer_tensors(transformer)
        shards = {name: f"diffusion_pytorch_model-0000{1 + ('ffn' in name)}-of-00002.safetensors" for name in tensors}
        for shard in set(shards.values()):
            save_file({name: tensors[name] for name in tensors if shards[name] == shard}, own / shard)
        (own / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return folder


def scaled_fp8(tensors, prefix=""):
    """ComfyUI's fp8_scaled: each linear layer's weight is its codes times the `scale_weight` beside it."""
    scaled = {f"{prefix}scaled_fp8": torch.zeros(0, dtype=_FP8)}
    for name, tensor in tensors.items():
        scaled[name] = tensor
        if tensor.dim() == 2 and not re.search("shared|relative_attention_bias", name):
            layer = name.removesuffix(".weight")
            scaled[name], scaled[f"{layer}.scale_weight"] = _in_fp8(tensor)
            scaled[f"{layer}.scale_input"] = torch.tensor(0.5)
    return scaled


def write_comfyui(pipeline, source, folder, *, scaled):
    """Write ComfyUI's files, and a copy of the saved pipeline `source` without the weights that they replace.

    Returns each transformer's file by expert. Scaled ones have the prefix of ComfyUI's checkpoints.
    """
    shutil.copytree(source, folder / "model")
    for part in ("transformer", "transformer_2", "vae", "text_encoder"):
        for file in folder.glob(f"model/{part}/*.safetensors"):
            file.unlink()
    save_file(vae_tensors(pipeline.vae), folder / "wan_vae.safetensors")
    text = _untied(pipeline.text_encoder)
    text = scaled_fp8(text) if scaled else _cast(text, torch.bfloat16)
    save_file(text | {"spiece_model": torch.zeros(9, dtype=torch.uint8)}, folder / "umt5_xxl.safetensors")
    files = {}
    for expert, transformer in _experts_of(pipeline).items():
        tensors = transformer_tensors(transformer)
        if transformer.config.image_dim:
            tensors["blocks.0.cross_attn.norm_added_q.weight"] = torch.ones(64)
        prefix = "model.diffusion_model."
        prefixed = {prefix + name: tensor for name, tensor in tensors.items()}
        files[expert] = folder / (f"wan2.2_{expert}_noise_14B.safetensors" if expert else "wan.safetensors")
        save_file(scaled_fp8(prefixed, prefix) if scaled else _cast(tensors, torch.bfloat16), files[expert])
    return files


class WanFiles:
    """Writes each model and layout into a folder when it is first asked for."""

    def __init__(self, folder, demo):
        self.folder = folder
        self.demo = demo
        self._pipelines = {}
        self._comfyui = {}

    def pipeline(self, model):
        """Shared between callers. It is also saved, as `folder / model`."""
        if model not in self._pipelines:
            pipeline = self._pipelines[model] = tiny_pipeline(model, self.demo / "wan" / "tokenizer")
            pipeline.set_progress_bar_config(disable=True)
            pipeline.save_pretrained(self.folder / model)
        return self._pipelines[model]

    def options(self, model, layout="diffusers", expert=None):
        """The options of a task that name the model, in `diffusers`, `wan-ai`, `comfyui` or `fp8`."""
        pipeline = self.pipeline(model)
        folder = self.folder / f"{model}-{layout}"
        options = {"model": self.folder / model, "expert": expert}
        if layout == "wan-ai":
            options["model"] = folder if folder.exists() else write_wan_ai(pipeline, folder)
        elif layout != "diffusers":
            if not folder.exists():
                self._comfyui[folder] = write_comfyui(pipeline, self.folder / model, folder, scaled=layout == "fp8")
            options |= {
                "model": folder / "model",
                "transformer": self._comfyui[folder][expert],
                "other_expert": self._comfyui[folder].get({"high": "low", "low": "high", None: "neither"}[expert]),
                "vae": folder / "wan_vae.safetensors",
                "text_encoder": folder / "umt5_xxl.safetensors",
            }
        return {name: str(value) for name, value in options.items() if value}
