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
from dstrainer.data.video.manifest import read_lines, read_speaker_folders
from dstrainer.data.video.options import DataSet
from dstrainer.data.video.probe_cache import content_digest
from dstrainer.data.video.rows import Row
from dstrainer.errors import UserError
from dstrainer.models.pretrained_files import Component
from dstrainer.models.video.encoders import FrozenEncoder
from dstrainer.tasks.distill import speech
from dstrainer.tasks.distill.footage import Footage
from dstrainer.tasks.distill.mouth_mask import MouthMask
from dstrainer.tasks.distill.prompt_dataset import PromptDataset
from dstrainer.tasks.distill.rollout import Conditions
from dstrainer.tasks.video.flow_data import FlowData
from dstrainer.tasks.video.options import Request


class DistillData(FlowData):
    # The student's clips are its own, and a mask of the data set's does not fit them.
    takes_loss_masks = False

    def constant_prompts(self) -> list[str]:
        return [*super().constant_prompts(), self.task.negative_prompt]

    @cached_property
    def speech_encoder(self) -> speech.SpeechEncoder:
        component = Component(self.task.lip_sync.encoder, "--task.lip_sync.encoder")
        all_layers = self.task.lip_sync.features == "all"
        return speech.SpeechEncoder(component, offload=self.task.offload_encoders, all_layers=all_layers)

    @cached_property
    def mouth(self) -> MouthMask:
        return MouthMask(self.task.lip_sync)

    @property
    def audio_features(self) -> int:
        """The number of audio features per latent frame."""
        return self.family.vae.temporal_stride * self.speech_encoder.width

    @property
    def input_channels(self) -> int:
        """Those of the noisy latents and of `Conditions.channels`."""
        if self.task.lip_sync.enabled:
            # It adds the first frame, the masked video, the reference, and one channel for the mask.
            return 4 * self.family.vae.channels + 1
        return int(self.task.denoiser.input_channels)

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
                f"{without_clips[0]} has only prompts. The first stage, the GAN loss, --task.conditioning and a "
                "mixture need clips."
            )
        if without_clips:
            return PromptDataset(parts, self._prompt_sample)
        # All ranks must roll out the same number of chunks.
        full_length = replace(sampler, options=replace(sampler.options, length_buckets=False))
        return super().join(parts, full_length, training=training)

    def _prompt_sample(self, prompt: str) -> dict[str, Any]:
        return {"prompt": self.prompts.of(prompt)}

    def prepare(self, clip: Clip) -> dict[str, Any]:
        if not self.task.lip_sync.enabled:
            return super().prepare(clip)
        frames = len(clip.positions)
        stride = self.family.vae.temporal_stride
        # Only a cache needs the key, for which the sound's file is read.
        audio_key = None
        if self.task.cache:
            audio_key = (content_digest(clip.row.files["audio"]), speech.sound_span(clip), frames, stride)
        audio = self.encoders.cached_or_pending("audio", audio_key, lambda: (speech.sound_of(clip), frames, stride))
        return self._prompt_sample(clip.row.prompt) | self.face_inputs(clip) | {"audio": audio}

    def face_inputs(self, clip: Clip) -> dict[str, Any]:
        """Lip sync's three videos, cached or pending."""
        shown = ~self.mouth.at(*clip.box[2:])
        return {
            "latents": self.encoders.latents_of(clip),
            "masked": self.encoders.latents_of(clip, shown=shown, how=self.mouth.key),
            "reference": self.encoders.latents_of(speech.reference_of(clip)),
        }

    def largest_sample(self) -> dict[str, Any]:
        sample = super().largest_sample()
        if self.task.lip_sync.enabled:
            latents = sample["latents"]
            sample |= {
                "masked": latents,
                "reference": latents,
                "audio": torch.zeros(latents.shape[1], self.audio_features),
            }
        return sample

    def conditions(self, inputs: dict[str, Tensor]) -> Conditions:
        """What the networks are conditioned on, from an encoded batch."""
        if self.task.lip_sync.enabled:
            return self._lip_conditions(inputs)
        conditions = Conditions(inputs["prompt"], image=inputs.get("image"))
        if "condition" in inputs:
            conditions.channels = self.task.denoiser.condition_channels(inputs["condition"])
        if "latents" in inputs and (given := self.task.denoiser.given_frames(inputs["latents"].shape[2])):
            conditions.given = inputs["latents"][:, :, :given]
        return conditions

    def _lip_conditions(self, inputs: dict[str, Tensor]) -> Conditions:
        stride = self.family.vae.spatial_stride
        latent_height, latent_width = inputs["masked"].shape[3:]
        mask = self.mouth.at(latent_height * stride, latent_width * stride)
        channels = speech.condition_channels(inputs["latents"][:, :, :1], mask, inputs["masked"], inputs["reference"])
        return Conditions(inputs["prompt"], channels, inputs["audio"])

    def unprompted(self, conditions: Conditions, prompt: str) -> Conditions:
        """The conditions of guidance's unconditional pass: that prompt, and no sound."""
        silence = None if conditions.audio is None else torch.zeros_like(conditions.audio)
        return replace(conditions, prompt=self.prompts.fixed(prompt, len(conditions.prompt)), audio=silence)

    def requested(self, request: Request) -> dict[str, Any]:
        if not self.task.lip_sync.enabled:
            return super().requested(request)
        request.check("Lip sync", needs=["video", "audio"], may_have=["prompt"])
        footage = Footage.read(str(request.video), str(request.audio), self.sampler)
        return {"seed": request.seed, "footage": footage} | self._prompt_sample(request.prompt)
