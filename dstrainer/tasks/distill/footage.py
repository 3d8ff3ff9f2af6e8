"""A video of any length and the sound to dub it with, read a stretch at a time."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dstrainer.data.video.clip_sampler import Clip, ClipSampler
from dstrainer.data.video.decode import Media, read_sound
from dstrainer.data.video.probe_cache import probe_file
from dstrainer.data.video.rows import Row
from dstrainer.errors import UnreadableSample, UserError
from dstrainer.tasks.distill.speech import SAMPLE_RATE

logger = logging.getLogger(__name__)


@dataclass
class Footage:
    """Past its end, it has its last frame and silence."""

    # It gives the file and the crop.
    first_frame: Clip
    frames: int
    fps: float
    waveform: np.ndarray

    @classmethod
    def read(cls, video: str, audio: str, sampler: ClipSampler) -> "Footage":
        """Take every frame of the video, at the size and the crop that the sampler gives it."""
        file = probe_file(str(Path(video).expanduser().absolute()))
        info = file.info
        if info.frames == 1:
            raise UserError(f"--video {video} is a single picture, and dubbing adds no frames. Give a video.")
        sampler = sampler.for_request()
        _, height, width = sampler.shape_for(file)
        first_frame = sampler.cut(Row(video, "", {"video": file.path}), {"video": file}, (1, height, width), 0)
        fps = info.fps if info.has_rate else sampler.options.fps
        return cls(first_frame, info.frames, fps, _read_speech(audio, info.frames / fps))

    def clip(self, frames: range) -> Clip:
        return replace(self.first_frame, positions=[min(frame, self.frames - 1) for frame in frames])

    def sound(self, frames: range) -> Tensor:
        first = round(frames.start / self.fps * SAMPLE_RATE)
        count = round(len(frames) / self.fps * SAMPLE_RATE)
        sound = self.waveform[first : first + count]
        return torch.from_numpy(np.pad(sound, (0, count - len(sound))))


def _read_speech(audio: str, seconds: float) -> np.ndarray:
    media = Media(str(Path(audio).expanduser().absolute()))
    try:
        waveform = read_sound(media, 0, seconds, SAMPLE_RATE)
    except UnreadableSample as error:
        raise UserError(f"--audio {error} Give a sound that is as long as the video.") from None
    with suppress(UnreadableSample):
        read_sound(media, seconds, 0.5, SAMPLE_RATE)
        logger.warning("--audio %s is longer than the video. Only its first %.2f s are used.", audio, seconds)
    return waveform
