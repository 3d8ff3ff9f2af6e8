"""Distill's data: clips, prompts alone, or talking heads with their sound."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dstrainer.data.video.clip_sampler import Clip, ClipSampler
from dstrainer.data.video.dataset import Part
from dstrainer.data.video.manifest import Row, read_lines, read_speaker_folders
from dstrainer.data.video.options import DataSet
from dstrainer.data.video.probe_cache import content_digest
from dstrainer.errors import UserError, require
from dstrainer.models.pretrained_files import Component
from dstrainer.models.wan.encoders import FrozenEncoder
from dstrainer.tasks.distill import speech
from dstrainer.tasks.distill.options import LipSync
from dstrainer.tasks.distill.prompt_dataset import Prompts
from dstrainer.tasks.distill.rollout import Conditions
from dstrainer.tasks.video.options import Request
from dstrainer.tasks.video.task import Batch
from dstrainer.tasks.video.text_conditioned_base import WanTask


@dataclass(kw_only=True)
class DistillInputs(WanTask):
    """What Distill learns from.

    Args:
        lip_sync: Audio-driven lip sync.
    """

    lip_sync: LipSync = field(default_factory=LipSync)

    def __post_init__(self) -> None:
        super().__post_init__()
        left, top, right, bottom = box = self.lip_sync.mask
        require(0 <= left < right <= 1 and 0 <= top < bottom <= 1, "task.lip_sync.mask", box, "a box within 0 to 1")

    @property
    def needs_clips(self) -> bool:
        return self.lip_sync.enabled

    @cached_property
    def speech_encoder(self) -> speech.SpeechEncoder:
        return speech.SpeechEncoder(
            Component(self.lip_sync.encoder, "--task.lip_sync.encoder"), offload=self.offload_encoders
        )

    @property
    def audio_features(self) -> int:
        return self.autoencoder.temporal_stride * self.speech_encoder.component.config["hidden_size"]

    def make_encoders(self) -> dict[str, FrozenEncoder]:
        return super().make_encoders() | ({"audio": self.speech_encoder} if self.lip_sync.enabled else {})

    def read_part(self, data_set: DataSet, path: Path) -> Sequence[Part]:
        if self.lip_sync.enabled:
            return [Part(path, read_speaker_folders(path, self.encoding), data_set.weight)]
        if path.suffix.lower() == ".txt":
            rows = [Row(line, line, {}) for line in read_lines(path, self.encoding)]
            return [Part(path, rows, data_set.weight, columns=())]
        return super().read_part(data_set, path)

    def join(self, parts: Sequence[Part], cutter: ClipSampler, *, training: bool) -> Any:
        without_clips = [part.path for part in parts if not part.columns]
        if without_clips and (self.needs_clips or len(without_clips) < len(parts)):
            raise UserError(
                f"{without_clips[0]} has only prompts. The first stage, the GAN loss and a mixture need clips."
            )
        if without_clips:
            return Prompts(parts, self._prompted)
        # All ranks must roll out the same number of chunks.
        whole = replace(cutter, options=replace(cutter.options, length_buckets=False))
        return super().join(parts, whole, training=training)

    def _prompted(self, prompt: str) -> dict[str, Any]:
        return {"prompt": self.prompt_of(prompt)}

    def prepare(self, cut: Clip) -> dict[str, Any]:
        sample = self._prompted(cut.row.prompt) | {"latents": self.latents_of(cut)}
        if not self.lip_sync.enabled:
            return sample
        box, frames, stride = tuple(self.lip_sync.mask), len(cut.positions), self.autoencoder.temporal_stride
        key = self.cache and (content_digest(cut.row.files["audio"]), speech.sound_span(cut), frames, stride)
        return sample | {
            "masked": self.latents_of(cut, shown=~speech.mouth_mask(box, *cut.box[2:]), how=box),
            "reference": self.latents_of(speech.reference_of(cut)),
            "audio": self.latent_encoding.later("audio", key, lambda: (speech.sound_of(cut), frames, stride)),
        }

    def largest_batch(self, size: int) -> Batch:
        latents = self.zero_latents()
        sample = {"seed": 0, "latents": latents, "prompt": self.zero_prompt()}
        if self.lip_sync.enabled:
            sample |= {
                "masked": latents,
                "reference": latents,
                "audio": torch.zeros(latents.shape[1], self.audio_features),
            }
        return self.collate([sample] * size)

    def conditions(self, given: dict[str, Tensor]) -> Conditions:
        if not self.lip_sync.enabled:
            return Conditions(given["prompt"])
        height, width = (side * self.autoencoder.spatial_stride for side in given["latents"].shape[3:])
        channels = speech.joined_channels(given, speech.mouth_mask(self.lip_sync.mask, height, width))
        return Conditions(given["prompt"], channels, given["audio"])

    def unprompted(self, given: Conditions, prompt: str) -> Conditions:
        """With that prompt, and without the sound."""
        silence = None if given.audio is None else torch.zeros_like(given.audio)
        return replace(given, prompt=self.fixed_prompt(prompt, len(given.prompt)), audio=silence)

    def requested(self, request: Request) -> dict[str, Any]:
        needs = ["video", "audio"] if self.lip_sync.enabled else []
        request.check("Lip sync" if needs else type(self).__name__, needs=needs, may_have=["prompt"])
        if needs:
            return self.requested_sample(request, {name: getattr(request, name) for name in needs}, whole=False)
        return {"seed": request.seed} | self._prompted(request.prompt)
