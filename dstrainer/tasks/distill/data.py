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
from dstrainer.tasks.distill.prompt_dataset import PromptDataset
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
        box = self.lip_sync.mask
        left, top, right, bottom = box
        require(0 <= left < right <= 1 and 0 <= top < bottom <= 1, "task.lip_sync.mask", box, "a box within 0 to 1")

    @property
    def needs_clips(self) -> bool:
        """Whether prompts alone are not enough to train on."""
        return self.lip_sync.enabled

    @cached_property
    def speech_encoder(self) -> speech.SpeechEncoder:
        component = Component(self.lip_sync.encoder, "--task.lip_sync.encoder")
        return speech.SpeechEncoder(component, offload=self.offload_encoders)

    @property
    def audio_features(self) -> int:
        """The number of audio features per latent frame."""
        return self.autoencoder.temporal_stride * self.speech_encoder.component.config["hidden_size"]

    def make_encoders(self) -> dict[str, FrozenEncoder]:
        encoders = super().make_encoders()
        if self.lip_sync.enabled:
            encoders["audio"] = self.speech_encoder
        return encoders

    def read_part(self, data_set: DataSet, path: Path) -> Sequence[Part]:
        if self.lip_sync.enabled:
            return [Part(path, read_speaker_folders(path, self.encoding), data_set.weight)]
        if path.suffix.lower() == ".txt":
            rows = [Row(line, line, {}) for line in read_lines(path, self.encoding)]
            return [Part(path, rows, data_set.weight, columns=())]
        return super().read_part(data_set, path)

    def join(self, parts: Sequence[Part], sampler: ClipSampler, *, training: bool) -> Any:
        without_clips = [part.path for part in parts if not part.columns]
        if without_clips and (self.needs_clips or len(without_clips) < len(parts)):
            raise UserError(
                f"{without_clips[0]} has only prompts. The first stage, the GAN loss and a mixture need clips."
            )
        if without_clips:
            return PromptDataset(parts, self._prompt_sample)
        # All ranks must roll out the same number of chunks.
        full_length = replace(sampler, options=replace(sampler.options, length_buckets=False))
        return super().join(parts, full_length, training=training)

    def _prompt_sample(self, prompt: str) -> dict[str, Any]:
        return {"prompt": self.prompt_of(prompt)}

    def prepare(self, clip: Clip) -> dict[str, Any]:
        sample = self._prompt_sample(clip.row.prompt) | {"latents": self.latents_of(clip)}
        if not self.lip_sync.enabled:
            return sample
        box = tuple(self.lip_sync.mask)
        frames = len(clip.positions)
        stride = self.autoencoder.temporal_stride
        # Only a cache needs the key, for which the sound's file is read.
        audio_key = None
        if self.cache:
            audio_key = (content_digest(clip.row.files["audio"]), speech.sound_span(clip), frames, stride)
        sample["masked"] = self.latents_of(clip, shown=~speech.mouth_mask(box, *clip.box[2:]), how=box)
        sample["reference"] = self.latents_of(speech.reference_of(clip))
        sample["audio"] = self.latent_encoding.cached_or_pending(
            "audio", audio_key, lambda: (speech.sound_of(clip), frames, stride)
        )
        return sample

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

    def conditions(self, inputs: dict[str, Tensor]) -> Conditions:
        """What the networks are conditioned on, from an encoded batch."""
        if not self.lip_sync.enabled:
            return Conditions(inputs["prompt"])
        stride = self.autoencoder.spatial_stride
        latent_height, latent_width = inputs["latents"].shape[3:]
        mask = speech.mouth_mask(self.lip_sync.mask, latent_height * stride, latent_width * stride)
        return Conditions(inputs["prompt"], speech.condition_channels(inputs, mask), inputs["audio"])

    def unprompted(self, conditions: Conditions, prompt: str) -> Conditions:
        """The conditions of guidance's unconditional pass: that prompt, and no sound."""
        silence = None if conditions.audio is None else torch.zeros_like(conditions.audio)
        return replace(conditions, prompt=self.fixed_prompt(prompt, len(conditions.prompt)), audio=silence)

    def requested(self, request: Request) -> dict[str, Any]:
        needs = ["video", "audio"] if self.lip_sync.enabled else []
        request.check("Lip sync" if needs else type(self).__name__, needs=needs, may_have=["prompt"])
        if needs:
            return self.requested_sample(request, {name: getattr(request, name) for name in needs}, whole=False)
        return {"seed": request.seed} | self._prompt_sample(request.prompt)
