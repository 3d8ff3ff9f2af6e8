"""The callbacks that write videos for people to look at. Their class names are keys in checkpoints."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from dstrainer.api.callback import Callback, TrainerView
from dstrainer.data.video.encode import as_gif, as_mp4, as_png
from dstrainer.errors import UnreadableSample
from dstrainer.tasks.video.options import Request, Sampling
from dstrainer.utils.atomic_files import write_atomically
from dstrainer.utils.devices import to_device
from dstrainer.utils.seeding import seed_host

logger = logging.getLogger(__name__)

# Each video's files by their suffix, and its GIF, by name.
_EncodedVideos = dict[str, tuple[dict[str, bytes], bytes]]


class VideoSource(Protocol):
    """What these callbacks use of a video task. `VideoTask` describes each member."""

    samples: Sampling
    device: torch.device
    unpreviewed: list[Any]

    @property
    def playing_fps(self) -> float: ...

    def train_data(self) -> Any: ...

    def val_data(self) -> Any: ...

    def collate(self, samples: list[Any]) -> Any: ...

    def previews(self, batch: Any) -> Iterator[dict[str, Tensor | str]]: ...

    def requested(self, request: Request) -> dict[str, Any]: ...

    def generate(self, networks: Mapping[str, nn.Module], batch: Any) -> dict[str, Tensor]: ...


@dataclass
class Preview(Callback):
    """Write the first steps' training samples to samples/preview/, as the task sees them."""

    task: VideoSource

    def on_step_end(self, trainer: TrainerView, metrics: Mapping[str, float]) -> None:
        # By seed, since padding and a step of several turns show a sample more than once.
        previews: dict[int, dict[str, Tensor | str]] = {}
        for batch in self.task.unpreviewed:
            previews.update(zip(batch["seed"], self.task.previews(batch), strict=True))
        self.task.unpreviewed.clear()
        for seed, preview in previews.items():
            for name, value in preview.items():
                stem = trainer.output_dir / "samples" / "preview" / f"step-{trainer.step}-{seed % 2**32:08x}-{name}"
                if isinstance(value, str):
                    write_atomically(stem.with_suffix(".txt"), f"{value}\n".encode(errors="replace"))
                else:
                    write_atomically(stem.with_suffix(".mp4"), as_mp4(value, self.task.playing_fps))


@dataclass
class SampleVideos(Callback):
    """Generate sample videos, from the same noise each time, and with the EMA weights if the run keeps any."""

    task: VideoSource
    _samples: list[Any] = field(default_factory=list)
    _last_generated_step: int | None = None

    def on_start(self, trainer: TrainerView) -> None:
        options = self.task.samples
        data = self.task.val_data() or self.task.train_data()
        self._samples = list(islice(_readable_samples(data), options.count))
        self._samples += [self.task.requested(Request(prompt=prompt)) for prompt in options.prompts]

    def on_step_end(self, trainer: TrainerView, metrics: Mapping[str, float]) -> None:
        every = self.task.samples.every
        if trainer.step == trainer.total_steps or (every and trainer.step % every == 0):
            self._generate_all(trainer)

    def on_log(self, trainer: TrainerView, record: Mapping[str, Any]) -> None:
        if "val_loss" in record:
            self._generate_all(trainer)

    def _generate_all(self, trainer: TrainerView) -> None:
        """Share the samples among the ranks, and write their videos on rank 0."""
        if self._last_generated_step == trainer.step or not self._samples:
            return
        self._last_generated_step = trainer.step
        world_size = len(trainer.all_gather(None))
        config = trainer.config
        has_ema = config.ema.decay or any(network.ema_decay for network in config.networks.values())
        with trainer.ema_weights() if has_ema else nullcontext():
            for first in range(0, len(self._samples), world_size):
                # Under ZeRO-3 a rank without a sample of its own must make the same calls.
                index = min(first + trainer.rank, len(self._samples) - 1)
                videos: _EncodedVideos = {}
                for rank_videos in trainer.all_gather(self._generate(trainer, index)):
                    videos |= rank_videos
                if trainer.rank == 0:
                    _write_videos(trainer, videos)
        logger.info("Wrote sample videos to %s.", trainer.output_dir / "samples" / f"step-{trainer.step:08d}")

    def _generate(self, trainer: TrainerView, index: int) -> _EncodedVideos:
        batch = to_device(self.task.collate([self._samples[index]]), self.task.device)
        videos = trainer.call(partial(self.task.generate, batch=batch))
        fps = self.task.playing_fps
        return {f"{index}-{name}": (_files_of(video, fps), as_gif(video, fps)) for name, video in videos.items()}


def _files_of(video: Tensor, fps: float) -> dict[str, bytes]:
    files = {".mp4": as_mp4(video, fps)}
    if video.shape[1] == 1:
        files[".png"] = as_png(video)
    return files


def _readable_samples(data: Any) -> Iterator[Any]:
    for index in range(len(data)):
        seed_host("sample video", index)
        try:
            sample = data[index]
        except UnreadableSample:
            continue
        if sample:
            yield sample


def _write_videos(trainer: TrainerView, videos: _EncodedVideos) -> None:
    from tensorboard.compat.proto.summary_pb2 import Summary

    from dstrainer.utils.tensorboard_events import EventFile

    # TensorBoard follows one file a folder, and torch's add_video needs moviepy.
    events = EventFile(trainer.output_dir / "tensorboard" / "samples")
    for name, (files, gif) in videos.items():
        for suffix, content in files.items():
            write_atomically(trainer.output_dir / "samples" / f"step-{trainer.step:08d}" / f"{name}{suffix}", content)
        events.add(trainer.step, [Summary.Value(tag=f"samples/{name}", image=Summary.Image(encoded_image_string=gif))])
