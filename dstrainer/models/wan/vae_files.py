"""The VAE of Wan 2.1 or 2.2 in a single file."""

import re
from dataclasses import dataclass
from typing import Any

from dstrainer.checkpoint.formats.renaming import Renaming
from dstrainer.checkpoint.weights import StoredTensor
from dstrainer.errors import UserError
from dstrainer.models.wan.converted import Converted, Shapes, count_numbered

_LEVELS = 4
_CHANNELS_2_1 = 16
CHANNELS_2_2 = 48
# The files have no latent statistics: Wan's source code states them. Those of 2.1 are diffusers' defaults.
# fmt: off
_CONFIG_2_2 = {
    "is_residual": True,
    "patch_size": 2,
    "in_channels": 12,
    "out_channels": 12,
    "scale_factor_spatial": 16,
    "latents_mean": [
        -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
        0.1570, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
        -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230, -0.0313, -0.1649, 0.0117, 0.0723,
        -0.2839, -0.2083, -0.0520, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
    ],
    "latents_std": [
        0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
        0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
        0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
        0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
    ],
}
# fmt: on
_IN_EACH_HALF = {
    "conv1": "conv_in",
    "middle.0": "mid_block.resnets.0",
    "middle.1": "mid_block.attentions.0",
    "middle.2": "mid_block.resnets.1",
    "head.0": "norm_out",
    "head.2": "conv_out",
}
_OUTSIDE_LEVELS = Renaming(
    outside_blocks={
        "conv1": "quant_conv",
        "conv2": "post_quant_conv",
        "encoder.downsamples": "encoder.down_blocks",
        **{f"encoder.{old}": f"encoder.{new}" for old, new in _IN_EACH_HALF.items()},
        **{f"decoder.{old}": f"decoder.{new}" for old, new in _IN_EACH_HALF.items()},
    },
    block_lists={},
    inside_block={},
)
_IN_RESIDUAL_BLOCK = {
    ".residual.0.": ".norm1.",
    ".residual.2.": ".conv1.",
    ".residual.3.": ".norm2.",
    ".residual.6.": ".conv2.",
    ".shortcut.": ".conv_shortcut.",
}
# 2.2 has a list of layers for each level. 2.1 has one list for all levels, which diffusers splits in the decoder.
_LAYER_2_2 = re.compile(r"(\w+)\.(down|up)samples\.(\d+)\.\w+samples\.(\d+)\.(.+)")
_DECODER_LAYER_2_1 = re.compile(r"decoder\.upsamples\.(\d+)\.(.+)")
_RESAMPLER = ("resample.", "time_conv.")


@dataclass(frozen=True)
class VaeFiles(Converted):
    description = "a Wan VAE"

    def translate(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        if "quant_conv.weight" in tensors:
            return tensors
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        # Each level ends in a resampler, but for the last.
        layers_per_level = count_numbered(shapes, r"decoder\.upsamples\.(\d+)\.") // _LEVELS + 1
        return {_diffusers_name(name, layers_per_level): tensor for name, tensor in tensors.items()}

    def config_for(self, shapes: Shapes) -> dict[str, Any]:
        channels, _, _, _, _ = shapes["post_quant_conv.weight"]
        if channels not in (_CHANNELS_2_1, CHANNELS_2_2):
            raise UserError(f"{self} has {channels} latent channels, whose statistics are unknown. Give its folder.")
        config = {
            "_class_name": "AutoencoderKLWan",
            "z_dim": channels,
            "base_dim": shapes["encoder.conv_in.weight"][0],
            "decoder_base_dim": shapes["decoder.norm_out.gamma"][0],
            # The decoder has one more at each level.
            "num_res_blocks": count_numbered(shapes, r"decoder\.up_blocks\.0\.resnets\.(\d+)\.") - 1,
        }
        return config | _CONFIG_2_2 if channels == CHANNELS_2_2 else config


def _diffusers_name(name: str, layers_per_level: int) -> str:
    for old, new in _IN_RESIDUAL_BLOCK.items():
        name = name.replace(old, new)
    if found := _LAYER_2_2.fullmatch(name):
        half, direction, level, number, inside = found.groups()
        layer = f"{direction}sampler" if inside.startswith(_RESAMPLER) else f"resnets.{number}"
        return f"{half}.{direction}_blocks.{level}.{layer}.{inside}"
    if found := _DECODER_LAYER_2_1.fullmatch(name):
        level, number = divmod(int(found[1]), layers_per_level)
        layer = "upsamplers.0" if found[2].startswith(_RESAMPLER) else f"resnets.{number}"
        return f"decoder.up_blocks.{level}.{layer}.{found[2]}"
    return _OUTSIDE_LEVELS.apply(name)
