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
from dstrainer.models.video.encoders import FrozenTransformer

SAMPLE_RATE = 16_000


class SpeechEncoder(FrozenTransformer):
    """wav2vec2, with its features grouped by latent frame."""

    class_name = "Wav2Vec2Model"
    # Only pretraining uses it.
    may_lack = ("masked_spec_embed",)

    @torch.no_grad()
    def encode_each(self, inputs: Sequence[tuple[Tensor, int, int]], device: torch.device) -> list[Tensor]:
        """Encode each (sound, number of frames, VAE's stride in time) to features (latent frames, stride x width)."""
        packed = []
        with self.on(device) as encoder:
            for sound, frames, stride in inputs:
                normalised = layer_norm(sound.to(device), sound.shape).to(encoder.dtype)
                features = encoder(normalised[None]).last_hidden_state.float()
                by_frame = interpolate(features.transpose(1, 2), frames, mode="linear")[0].T
                # The first latent frame holds only frame 0.
                padded = torch.cat([by_frame[:1].expand(stride - 1, -1), by_frame])
                packed.append(padded.reshape(-1, stride * by_frame.shape[1]))
        return packed


def sound_span(clip: Clip) -> tuple[float, float]:
    """The start and the length of the clip's sound, in seconds."""
    first = clip.positions[0]
    last = clip.positions[-1]
    frames = len(clip.positions)
    fps = clip.files["video"].info.fps
    return first / fps, (last - first) * frames / max(1, frames - 1) / fps


def sound_of(clip: Clip) -> Tensor:
    return torch.from_numpy(read_sound(Media(clip.row.files["audio"]), *sound_span(clip), SAMPLE_RATE))


def reference_of(clip: Clip) -> Clip:
    """A reference clip of the video's other frames, or else of the clip's first frame.

    Any others of the clip's own frames would give the mouth away.
    """
    first = int(clip.positions[0])
    last = round(clip.positions[-1])
    outside = [*range(last + 1, clip.files["video"].info.frames), *range(first)] or [first]
    return replace(clip, positions=list(islice(cycle(outside), len(clip.positions))))


def mouth_mask(box: Sequence[float], height: int, width: int) -> Tensor:
    """True where the video is to be redrawn."""
    left, top, right, bottom = box
    mask = torch.zeros(height, width, dtype=torch.bool)
    mask[round(top * height) : round(bottom * height), round(left * width) : round(right * width)] = True
    return mask


def condition_channels(inputs: dict[str, Any], mask: Tensor) -> Tensor:
    """Join the first frame, the mask, the masked video and the reference along the channels."""
    latents = inputs["latents"]
    latent_mask = adaptive_max_pool2d(mask.to(latents)[None], latents.shape[3:])
    latent_mask = latent_mask.expand(len(latents), 1, *latents.shape[2:])
    first_frame = latents[:, :, :1].expand_as(latents)
    return torch.cat([first_frame, latent_mask, inputs["masked"], inputs["reference"]], dim=1)
