"""bitsandbytes' 8-bit encoding of Adam's moments: a byte picks one of 256 levels, which a block's maximum scales."""

from collections.abc import Mapping
from functools import cache

import torch
from torch.nn.functional import pad

from dstrainer.optim.quantize import BLOCK


@cache
def levels(moment: str, device: torch.device) -> torch.Tensor:
    """The 256 values that a moment's codes stand for, in ascending order."""
    from bitsandbytes.functional import create_dynamic_map

    return create_dynamic_map(signed=moment == "exp_avg").to(device)


def quantize(exp_avg: torch.Tensor, exp_avg_sq: torch.Tensor) -> dict[str, torch.Tensor]:
    """Encode both flat moments with rounding to the nearest level, in blocks from element 0."""
    tensors = {}
    for moment, values in (("exp_avg", exp_avg), ("exp_avg_sq", exp_avg_sq)):
        blocks = pad(values, (0, -values.numel() % BLOCK)).view(-1, BLOCK)
        scales = blocks.abs().amax(dim=1)
        divisors = scales.where(scales > 0, 1.0)
        scaled = (blocks / divisors[:, None]).flatten()[: values.numel()]
        table = levels(moment, values.device)
        midpoints = (table[1:] + table[:-1]) / 2
        codes = torch.bucketize(scaled, midpoints)
        if moment == "exp_avg_sq":
            # A second moment that rounded to zero would make the next update huge.
            codes = codes.maximum((values > 0).long())
        tensors[f"{moment}_codes"] = codes.to(torch.uint8)
        tensors[f"{moment}_scales"] = scales
    return tensors


def dequantize(tensors: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """Both moments as flat fp32 tensors."""

    def decode(moment: str) -> torch.Tensor:
        codes = tensors[f"{moment}_codes"]
        scales = tensors[f"{moment}_scales"].repeat_interleave(BLOCK)[: codes.numel()]
        return levels(moment, codes.device)[codes.int()] * scales

    return decode("exp_avg"), decode("exp_avg_sq")
