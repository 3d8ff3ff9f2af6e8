"""Dub a video of any length, in memory that does not grow with it."""

import logging
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dstrainer.data.video.encode import to_bytes, to_float
from dstrainer.errors import UserError
from dstrainer.models.wan.causal_vae import VaeStream
from dstrainer.tasks.distill.data import DistillData
from dstrainer.tasks.distill.footage import Footage
from dstrainer.tasks.distill.rollout import Conditions, Rollout, roll_out
from dstrainer.tasks.video import flow_matching
from dstrainer.utils.seeding import derive_seed

logger = logging.getLogger(__name__)


@dataclass
class Dubbing:
    data: DistillData
    student: Any
    times: Sequence[float]
    footage: Footage
    prompt: Tensor
    seed: int

    def run(self) -> Tensor:
        """The dubbed video, as uint8 of shape (3, T, H, W), with a frame for each of the footage's."""
        parts = self._in_one_rollout() if self.data.task.causal.positions_follow_window else self._in_segments()
        return _joined_on_disk(parts)[:, : self.footage.frames]

    @property
    def _stride(self) -> int:
        return self.data.family.vae.temporal_stride

    def _stretch(self, start: int) -> range:
        """The frames from `start` on: as many as in training, or the rest, rounded up to what the VAE takes."""
        count = min(self.data.task.num_frames, self.footage.frames - start)
        later_latents = max(1, math.ceil((count - 1) / self._stride))
        return range(start, start + 1 + later_latents * self._stride)

    def _audio(self, frames: range) -> Tensor:
        sound = (self.footage.sound(frames), len(frames), self._stride)
        return torch.stack(self.data.speech_encoder.encode_each([sound], self.prompt.device))

    def _in_segments(self) -> Iterator[Tensor]:
        """Dub one clip of the trained length after another, for a student that knows no later positions."""
        length = len(self._stretch(0))
        if self.footage.frames > length:
            logger.warning(
                "Dubbing in separate segments of %d frames, whose seams may show. A student that is trained with "
                "--task.causal.window and --task.causal.positions window has none.",
                length,
            )
        for done in range(0, self.footage.frames, length):
            # The last segment overlaps the one before, so that it has the full length too.
            start = max(0, min(done, self.footage.frames - length))
            yield self._segment(self._stretch(start))[:, done - start :]

    def _segment(self, frames: range) -> Tensor:
        videos = self.data.face_inputs(self.footage.clip(frames))
        inputs = self.data.encoded({name: [video] for name, video in videos.items()})
        conditions = self.data.conditions(inputs | {"prompt": self.prompt, "audio": self._audio(frames)})
        seed = derive_seed(self.seed, "segment", frames.start) if frames.start else self.seed
        shape = inputs["latents"].shape[1:]
        x = roll_out(self.student, conditions, [seed], shape, self.times, self.data.task.causal)
        return self.data.family.vae.decode(x)[0]

    def _in_one_rollout(self) -> Iterator[Tensor]:
        """Encode, generate and decode chunk by chunk. The VAE and the student carry their past along."""
        task = self.data.task
        if task.vae_tile:
            logger.warning("--task.vae_tile does not apply here: the VAE takes whole frames, a few at a time.")
        rollout = Rollout(self.student, self.times, task.causal)
        decoder = VaeStream(task.family.vae)
        for number, conditions in enumerate(_in_chunks(self._latent_frames(), task.causal.chunk)):
            assert conditions.channels is not None
            shape = (task.family.vae.channels, *conditions.channels.shape[2:])
            noises = []
            for step in range(len(self.times)):
                purpose = f"rollout {step} of chunk {number}"
                noises.append(flow_matching.draw_noise([self.seed], shape, self.prompt.device, purpose))
            yield decoder.decode(rollout.next_chunk(conditions, noises))[0]

    def _latent_frames(self) -> Iterator[Conditions]:
        """Each latent frame's conditions. The reference is the video itself, as in LipForcing."""
        device = self.prompt.device
        masked_stream = VaeStream(self.data.family.vae)
        reference_stream = VaeStream(self.data.family.vae)
        inputs = {"prompt": self.prompt}
        # wav2vec2 hears stretches of the trained length. Each begins on the last frame of the one before.
        for start in range(0, max(1, self.footage.frames - 1), len(self._stretch(0)) - 1):
            frames = self._stretch(start)
            overlap = 1 if start else 0
            pixels = to_float(self.footage.clip(frames[overlap:]).pixels().to(device))[None]
            shown = ~self.data.mouth.at(*pixels.shape[3:]).to(device)
            inputs["masked"] = masked_stream.encode(pixels * shown)
            inputs["reference"] = reference_stream.encode(pixels)
            inputs["audio"] = self._audio(frames)[:, overlap:]
            # For the video's first frame.
            inputs.setdefault("latents", inputs["reference"])
            conditions = self.data.conditions(inputs)
            for frame in range(inputs["masked"].shape[2]):
                yield conditions.for_frames(range(frame, frame + 1))


def _in_chunks(frames: Iterator[Any], size: int) -> Iterator[Conditions]:
    """Join the conditions of single latent frames."""
    while chunk := list(islice(frames, size)):
        channels = torch.cat([frame.channels for frame in chunk], dim=2)
        audio = torch.cat([frame.audio for frame in chunk], dim=1)
        yield replace(chunk[0], channels=channels, audio=audio)


def _joined_on_disk(parts: Iterable[Tensor]) -> Tensor:
    """Join pixels (3, T, H, W) in time, as uint8 in a temporary file that is mapped into memory."""
    with tempfile.TemporaryFile() as file:
        for part in parts:
            frames = to_bytes(part).permute(1, 2, 3, 0).cpu().numpy()
            try:
                file.write(frames.tobytes())
                file.flush()
            except OSError as error:
                raise UserError(
                    f"The dubbed frames cannot be kept in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR."
                ) from None
        video = np.memmap(file, np.uint8, "r+").reshape(-1, *frames.shape[1:])
    return torch.from_numpy(video).permute(3, 0, 1, 2)
