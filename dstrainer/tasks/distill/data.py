"""Distill's data: clips, prompts alone, or talking heads with their sound."""

from collections.abc import Sequence
from dataclasses import replace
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
from dstrainer.errors import UserError
from dstrainer.models.pretrained_files import Component
from dstrainer.models.video.encoders import FrozenEncoder
from dstrainer.tasks.distill import speech
from dstrainer.tasks.distill.prompt_dataset import PromptDataset
from dstrainer.tasks.distill.rollout import Conditions
from dstrainer.tasks.video.clip_data import ClipData
from dstrainer.tasks.video.options import Request


class DistillData(ClipData):
    def constant_prompts(self) -> list[str]:
        return [*super().constant_prompts(), self.task.negative_prompt]

    @cached_property
    def speech_encoder(self) -> speech.SpeechEncoder:
        component = Component(self.task.lip_sync.encoder, "--task.lip_sync.encoder")
        return speech.SpeechEncoder(component, offload=self.task.offload_encoders)

    @property
    def audio_features(self) -> int:
        """The number of audio features per latent frame."""
        return self.family.vae.temporal_stride * self.speech_encoder.component.config["hidden_size"]

    def make_encoders(self) -> dict[str, FrozenEncoder]:
        encoders = super().make_encoders()
        if self.task.lip_sync.enabled:
            encoders["audio"] = self.speech_encoder
        return encoders

    def read_part(self, data_set: DataSet, path: Path) -> Sequence[Part]:
        if self.task.lip_sync.enabled:
            return [Part(path, read_speaker_folders(path, self.task.encoding), data_set.weight)]
        if path.suffix.lower() == ".txt":
            rows = [Row(line, line, {}) for line in read_lines(path, self.task.encoding)]
            return [Part(path, rows, data_set.weight, columns=())]
        return super().read_part(data_set, path)

    def join(self, parts: Sequence[Part], sampler: ClipSampler, *, training: bool) -> Any:
        without_clips = [part.path for part in parts if not part.columns]
        if without_clips and (self.task.needs_clips or len(without_clips) < len(parts)):
            raise UserError(
                f"{without_clips[0]} has only prompts. The first stage, the GAN loss and a mixture need clips."
            )
        if without_clips:
            return PromptDataset(parts, self._prompt_sample)
        # All ranks must roll out the same number of chunks.
        full_length = replace(sampler, options=replace(sampler.options, length_buckets=False))
        return super().join(parts, full_length, training=training)

    def _prompt_sample(self, prompt: str) -> dict[str, Any]:
        return {"prompt": self.prompts.of(prompt)}

    def prepare(self, clip: Clip) -> dict[str, Any]:
        sample = self._prompt_sample(clip.row.prompt) | {"latents": self.encoders.latents_of(clip)}
        if not self.task.lip_sync.enabled:
            return sample
        box = tuple(self.task.lip_sync.mask)
        frames = len(clip.positions)
        stride = self.family.vae.temporal_stride
        # Only a cache needs the key, for which the sound's file is read.
        audio_key = None
        if self.task.cache:
            audio_key = (content_digest(clip.row.files["audio"]), speech.sound_span(clip), frames, stride)
        sample["masked"] = self.encoders.latents_of(clip, shown=~speech.mouth_mask(box, *clip.box[2:]), how=box)
        sample["reference"] = self.encoders.latents_of(speech.reference_of(clip))
        sample["audio"] = self.encoders.cached_or_pending(
            "audio", audio_key, lambda: (speech.sound_of(clip), frames, stride)
        )
        return sample

    def largest_sample(self) -> dict[str, Any]:
        latents = self.zero_latents()
        sample = {"latents": latents, "prompt": self.prompts.zeros()}
        if self.task.lip_sync.enabled:
            sample |= {
                "masked": latents,
                "reference": latents,
                "audio": torch.zeros(latents.shape[1], self.audio_features),
            }
        return sample

    def conditions(self, inputs: dict[str, Tensor]) -> Conditions:
        """What the networks are conditioned on, from an encoded batch."""
        if not self.task.lip_sync.enabled:
            return Conditions(inputs["prompt"])
        stride = self.family.vae.spatial_stride
        latent_height, latent_width = inputs["latents"].shape[3:]
        mask = speech.mouth_mask(self.task.lip_sync.mask, latent_height * stride, latent_width * stride)
        return Conditions(inputs["prompt"], speech.condition_channels(inputs, mask), inputs["audio"])

    def unprompted(self, conditions: Conditions, prompt: str) -> Conditions:
        """The conditions of guidance's unconditional pass: that prompt, and no sound."""
        silence = None if conditions.audio is None else torch.zeros_like(conditions.audio)
        return replace(conditions, prompt=self.prompts.fixed(prompt, len(conditions.prompt)), audio=silence)

    def requested(self, request: Request) -> dict[str, Any]:
        needs = ["video", "audio"] if self.task.lip_sync.enabled else []
        request.check("Lip sync" if needs else type(self.task).__name__, needs=needs, may_have=["prompt"])
        if needs:
            return self.requested_sample(request, {name: getattr(request, name) for name in needs}, whole=False)
        return {"seed": request.seed} | self._prompt_sample(request.prompt)
