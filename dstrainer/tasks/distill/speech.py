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
from dstrainer.models.pretrained_files import Component
from dstrainer.models.video.encoders import FrozenTransformer

SAMPLE_RATE = 16_000


class SpeechEncoder(FrozenTransformer):
    """wav2vec2, with its features grouped by latent frame."""

    class_name = "Wav2Vec2Model"
    # Only pretraining uses it.
    may_lack = ("masked_spec_embed",)

    def __init__(self, component: Component, *, offload: bool = False, all_layers: bool = False) -> None:
        super().__init__(component, offload=offload)
        self.all_layers = all_layers

    @property
    def digest(self) -> str:
        return f"{self.component.digest} all layers" if self.all_layers else self.component.digest

    @property
    def width(self) -> int:
        """The number of features for one frame of the video."""
        config = self.component.config
        # The result, the first layer's input, and each layer's output.
        outputs = config["num_hidden_layers"] + 2 if self.all_layers else 1
        return int(outputs * config["hidden_size"])

    @torch.no_grad()
    def encode_each(self, inputs: Sequence[tuple[Tensor, int, int]], device: torch.device) -> list[Tensor]:
        """Encode each (sound, number of frames, VAE's stride in time) to features (latent frames, stride x width)."""
        features_of = _all_layers if self.all_layers else _last_layer
        packed = []
        with self.on(device) as encoder:
            for sound, frames, stride in inputs:
                normalised = layer_norm(sound.to(device), sound.shape).to(encoder.dtype)
                by_frame = features_of(encoder, normalised[None], frames)
                # The first latent frame holds only frame 0.
                padded = torch.cat([by_frame[:1].expand(stride - 1, -1), by_frame])
                packed.append(padded.reshape(-1, stride * by_frame.shape[1]))
        return packed


def _last_layer(encoder: Any, sound: Tensor, frames: int) -> Tensor:
    features = encoder(sound).last_hidden_state.float()
    return interpolate(features.transpose(1, 2), frames, mode="linear")[0].T


def _all_layers(encoder: Any, sound: Tensor, frames: int) -> Tensor:
    """LipForcing resamples between wav2vec2's convolutions and its transformer, which then has a token a frame."""

    def resample(module: Any, inputs: Any, features: Tensor) -> Tensor:
        return interpolate(features, frames, mode="linear", align_corners=True)

    with encoder.feature_extractor.register_forward_hook(resample):
        output = encoder(sound, output_hidden_states=True)
    return torch.cat([output.last_hidden_state, *output.hidden_states], dim=2)[0].float()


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


def condition_channels(first_frame: Tensor, mask: Tensor, masked: Tensor, reference: Tensor) -> Tensor:
    """Join the first frame's latent, the mask, the masked video and the reference along the channels."""
    latent_mask = adaptive_max_pool2d(mask.to(masked)[None], masked.shape[3:])
    latent_mask = latent_mask.expand(len(masked), 1, *masked.shape[2:])
    return torch.cat([first_frame.expand_as(masked), latent_mask, masked, reference], dim=1)
