"""A video's motion clip, and its pairs of a source frame and a later target."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dstrainer.data.video.dataset import digest_of
from dstrainer.data.video.decode import Media, VideoInfo, probe, read_frames
from dstrainer.data.video.manifest import read_rows
from dstrainer.data.video.tar_shards import Shards, find_shards
from dstrainer.errors import UnreadableSample
from dstrainer.tasks.motion.augment import augment
from dstrainer.tasks.motion.frame_sampling import choose_frames, frames_spanned, stride_for
from dstrainer.tasks.motion.options import Augmentation, FrameDistance
from dstrainer.version import RUN_VERSION

logger = logging.getLogger(__name__)

# The smallest crop has half the side, so larger frames would only be thrown away.
_LARGEST_ZOOM = 2


class _ManifestVideos:
    """The videos of a manifest or a folder, with the methods of `Shards`."""

    def __init__(self, path: Path, encoding: str | None, run_version: int) -> None:
        self._rows = read_rows(path, captions=False, encoding=encoding, run_version=run_version)
        if any(row.mask or row.repeats > 1 for row in self._rows):
            logger.warning("%s has loss masks or repeats, and Motion uses neither.", path)

    def __len__(self) -> int:
        return len(self._rows)

    def digest(self) -> str:
        return digest_of(row.name for row in self._rows)

    def read(self, number: int) -> Media:
        return Media(self._rows[number].files["video"])


def open_videos(
    name: str, option: str, encoding: str | None = None, run_version: int = RUN_VERSION
) -> Shards | _ManifestVideos:
    if shards := find_shards(name, option):
        return Shards(shards, option)
    return _ManifestVideos(Path(name).expanduser().absolute(), encoding, run_version)


def frames_at(
    media: Media, info: VideoInfo, positions: Sequence[int], size: tuple[int, int], zoom: float = 1
) -> torch.Tensor:
    """Read uncropped uint8 frames (T, 3, H, W), no larger than needed to cover `zoom` times the size."""
    scale = min(1.0, zoom * max(size[0] / info.height, size[1] / info.width))
    scaled = max(1, round(info.height * scale)), max(1, round(info.width * scale))
    return torch.from_numpy(read_frames(media, info, positions, scaled)).permute(0, 3, 1, 2)


@dataclass
class MotionSamples:
    """Motion's data set. Each fetch draws other frames and augmentations."""

    videos: Shards | _ManifestVideos
    limit: int | None
    num_frames: int
    fps: float
    size: tuple[int, int]
    distance: FrameDistance
    clip_augmentation: Augmentation
    pair_augmentation: Augmentation
    black_corners: bool = False

    @property
    def fingerprint(self) -> str:
        return self.videos.digest()

    def __len__(self) -> int:
        return min(len(self.videos), self.limit or len(self.videos))

    def __getitem__(self, index: int) -> dict[str, Any]:
        media = self.videos.read(index)
        rng = random.Random(random.getrandbits(62))
        info = probe(media)
        stride = stride_for(info.fps, self.fps)
        needed = frames_spanned(self.num_frames, stride)
        if info.frames < needed:
            raise UnreadableSample(
                f"{media.name} is too short: it has {info.frames} frames, and a sample spans {needed}."
            )
        choice = choose_frames(info.frames, info.fps, stride, self.num_frames, self.distance, rng)
        frames = frames_at(media, info, choice.clip + choice.targets, self.size, _LARGEST_ZOOM)
        clip = frames[: self.num_frames]
        target_frames = frames[self.num_frames :]
        augmented = partial(augment, size=self.size, rng=rng, black_corners=self.black_corners)
        pairs = []
        # The clip's last frames have no target.
        for pair in zip(clip, target_frames, strict=False):
            pairs.append(augmented(torch.stack(pair), ranges=self.pair_augmentation))
        sources, targets = torch.stack(pairs).unbind(1)
        return {
            "seed": rng.getrandbits(62),
            "clip": augmented(clip, ranges=self.clip_augmentation),
            "sources": sources,
            "targets": targets,
            "distances": torch.tensor(choice.distances),
        }
