"""What lip sync adds to a sample: its sound, and the video around the mouth."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import adaptive_max_pool2d, interpolate, layer_norm

from dstrainer.data.video.clip_sampler import Clip
from dstrainer.data.video.decode import Media, read_sound
from dstrainer.models.wan.encoders import FrozenTransformer

SAMPLE_RATE = 16_000


class SpeechEncoder(FrozenTransformer):
    class_name = "Wav2Vec2Model"
    # Only pretraining uses it.
    may_lack = ("masked_spec_embed",)

    @torch.no_grad()
    def encode_each(self, inputs: Sequence[tuple[Tensor, int, int]], device: torch.device) -> list[Tensor]:
        """From each sound, its number of frames and the VAE's stride in time, to (latent frames, stride x width)."""
        packed = []
        with self.on(device) as encoder:
            for sound, frames, stride in inputs:
                normalised = layer_norm(sound.to(device), sound.shape).to(encoder.dtype)
                features = encoder(normalised[None]).last_hidden_state.float()
                by_frame = interpolate(features.transpose(1, 2), frames, mode="linear")[0].T
                # The first latent frame holds only frame 0.
                packed.append(
                    torch.cat([by_frame[:1].expand(stride - 1, -1), by_frame]).reshape(-1, stride * by_frame.shape[1])
                )
        return packed


def sound_span(cut: Clip) -> tuple[float, float]:
    """The start and the length, in seconds."""
    first, last, frames = cut.positions[0], cut.positions[-1], len(cut.positions)
    fps = cut.files["video"].info.fps
    return first / fps, (last - first) * frames / max(1, frames - 1) / fps


def sound_of(cut: Clip) -> Tensor:
    return torch.from_numpy(read_sound(Media(cut.row.files["audio"]), *sound_span(cut), SAMPLE_RATE))


def reference_of(cut: Clip) -> Clip:
    """The frames outside the cut, or else its first. Any others of its own would give the mouth away."""
    first, last = int(cut.positions[0]), round(cut.positions[-1])
    outside = [*range(last + 1, cut.files["video"].info.frames), *range(first)] or [first]
    return replace(cut, positions=list(islice(cycle(outside), len(cut.positions))))


def mouth_mask(box: Sequence[float], height: int, width: int) -> Tensor:
    """True where the video is to be redrawn."""
    mask, (left, top, right, bottom) = torch.zeros(height, width, dtype=torch.bool), box
    mask[round(top * height) : round(bottom * height), round(left * width) : round(right * width)] = True
    return mask


def joined_channels(given: dict[str, Any], mask: Tensor) -> Tensor:
    """The first frame, the mask, the masked video and the reference."""
    latents = given["latents"]
    shrunk = adaptive_max_pool2d(mask.to(latents)[None], latents.shape[3:]).expand(len(latents), 1, *latents.shape[2:])
    return torch.cat([latents[:, :, :1].expand_as(latents), shrunk, given["masked"], given["reference"]], dim=1)
