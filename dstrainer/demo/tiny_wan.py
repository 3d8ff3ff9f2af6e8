"""Tiny Wan pipelines of the real classes, in the real folder layout."""

import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import diffusers
import torch
import transformers
from torch import Tensor, nn

from dstrainer.checkpoint.formats.hf_files import json_bytes
from dstrainer.demo.tiny_encoders import fit_autoencoder
from dstrainer.models.pretrained_files import PIPELINE_INDEX

Style = Literal["2.1", "2.2", "2.1-i2v"]

_WIDTH = 32
_VAE_2_2 = {
    "z_dim": 48,
    "patch_size": 2,
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "scale_factor_spatial": 16,
}


def write_tiny_wan(
    folder: Path,
    style: Style,
    clips: Tensor | None = None,
    *,
    captions: Sequence[str] = (),
    vae_steps: int = 0,
    seed: int = 0,
) -> Path:
    """Write a pipeline of random weights, whose VAE is trained for `vae_steps` on clips (N, 3, T, H, W) in [-1, 1].

    The VAE's latent statistics are measured on the clips. The tokenizer knows the captions' words, and spells others.
    """
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        vae = _vae(style, _random_clips() if clips is None else clips, vae_steps)
        tokenizer = _tokenizer(captions)
        parts = {
            "vae": vae,
            "tokenizer": tokenizer,
            "text_encoder": _text_encoder(len(tokenizer)),
            "transformer": _transformer(vae.config.z_dim, takes_image=style == "2.1-i2v"),
            "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0),
        }
        if style == "2.1-i2v":
            parts |= _image_parts()
    index: dict[str, Any] = {
        "_class_name": "WanImageToVideoPipeline" if style == "2.1-i2v" else "WanPipeline",
        "_diffusers_version": diffusers.__version__,
        "expand_timesteps": style == "2.2",
    }
    for name, part in parts.items():
        part.save_pretrained(folder / name)
        library = type(part).__module__.partition(".")[0]
        index[name] = [library, type(part).__name__]
    (folder / PIPELINE_INDEX).write_bytes(json_bytes(index))
    return folder


def _random_clips() -> Tensor:
    return nn.functional.interpolate(torch.rand(4, 3, 2, 4, 4) * 2 - 1, (5, 32, 32), mode="trilinear")


def _vae(style: Style, clips: Tensor, steps: int) -> Any:
    options = _VAE_2_2 if style == "2.2" else {}
    vae = diffusers.AutoencoderKLWan(base_dim=8, num_res_blocks=1, **options)
    if steps:
        _init_as_blur(vae)
    fit_autoencoder(vae, clips, steps, lr=2e-3)
    with torch.no_grad():
        latents = vae.encode(clips[:: 1 + len(clips) // 24]).latent_dist.mode()
    by_channel = latents.transpose(0, 1).flatten(1)
    vae.register_to_config(latents_mean=by_channel.mean(1).tolist(), latents_std=by_channel.std(1).tolist())
    return vae


@torch.no_grad()
def _init_as_blur(vae: nn.Module) -> None:
    """Initialize the VAE to pass on a blurred input. From the usual start, a short fit learns only the mean clip."""
    blur = torch.tensor([0.25, 0.5, 0.25])
    for name, layer in vae.named_modules():
        if not isinstance(layer, nn.Conv2d | nn.Conv3d):
            continue
        layer.get_parameter("bias").zero_()
        if name.endswith((".conv2", ".proj")):
            layer.weight.zero_()
        elif not name.endswith((".conv1", ".to_qkv")):
            weight = layer.weight.mul_(0.1)
            outputs, inputs, *_, height, width = weight.shape
            # Upsampling in time doubles the channels, and makes two frames of them.
            copies = outputs // inputs if name.endswith("time_conv") else 1
            identity = torch.eye(outputs // copies, inputs).repeat(copies, 1)
            if isinstance(layer, nn.Conv2d):
                weight += identity[..., None, None] * torch.outer(blur, blur)
            else:
                weight[:, :, -1, height // 2, width // 2] += identity
    # Beside a large constant channel, the norm at the end is nearly linear in the three colours.
    for half in ("encoder", "decoder"):
        vae.get_parameter(f"{half}.conv_in.bias")[3] = 3.0
    vae.get_parameter("decoder.conv_out.bias").fill_(-0.7)


def _tokenizer(captions: Sequence[str]) -> Any:
    words = sorted({f"▁{word}" for word in " ".join(captions).split()})
    pieces = [*words, "▁", *string.ascii_letters, *string.digits, *string.punctuation]
    special = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0)]
    vocab = special + [(piece, -1.0) for piece in pieces]
    return transformers.T5Tokenizer(vocab=vocab, extra_ids=0)


def _text_encoder(vocab_size: int) -> Any:
    config = transformers.UMT5Config(
        vocab_size=vocab_size, d_model=_WIDTH, d_kv=8, d_ff=2 * _WIDTH, num_layers=1, num_heads=4
    )
    return transformers.UMT5EncoderModel(config)


def _transformer(channels: int, *, takes_image: bool) -> Any:
    inputs = {"in_channels": channels}
    if takes_image:
        inputs = {"in_channels": 2 * channels + 4, "image_dim": _WIDTH, "added_kv_proj_dim": 64}
    return diffusers.WanTransformer3DModel(
        **inputs,
        out_channels=channels,
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=32,
        ffn_dim=128,
        text_dim=_WIDTH,
        freq_dim=32,
        rope_max_seq_len=64,
    )


def _image_parts() -> dict[str, Any]:
    from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil

    config = transformers.CLIPVisionConfig(
        hidden_size=_WIDTH,
        intermediate_size=_WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=16,
        patch_size=8,
    )
    return {
        "image_encoder": transformers.CLIPVisionModel(config),
        "image_processor": CLIPImageProcessorPil(size={"height": 16, "width": 16}, do_center_crop=False),
    }
