"""The callbacks that write videos for people to look at."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from dstrainer.api.callback import Callback, TrainerView
from dstrainer.data.video.encode import as_gif, as_mp4
from dstrainer.errors import UnreadableSample
from dstrainer.utils.atomic_files import write_atomically
from dstrainer.utils.devices import to_device
from dstrainer.utils.seeding import seed_host

if TYPE_CHECKING:
    from dstrainer.tasks.video.task import VideoTask

logger = logging.getLogger(__name__)


@dataclass
class Preview(Callback):
    task: VideoTask

    def on_step_end(self, trainer: TrainerView, metrics: Mapping[str, float]) -> None:
        # A step of several turns, and padding, show samples again.
        seen = {
            seed: preview
            for batch in self.task.unpreviewed
            for seed, preview in zip(batch["seed"], self.task.previews(batch), strict=True)
        }
        self.task.unpreviewed.clear()
        for seed, preview in seen.items():
            for name, value in preview.items():
                stem = trainer.output_dir / "samples" / "preview" / f"step-{trainer.step}-{seed % 2**32:08x}-{name}"
                if isinstance(value, str):
                    write_atomically(stem.with_suffix(".txt"), f"{value}\n".encode(errors="replace"))
                else:
                    write_atomically(stem.with_suffix(".mp4"), as_mp4(value, self.task.playing_fps))


@dataclass
class SampleVideos(Callback):
    """With the same noise each time, and with the averaged weights if the run keeps any."""

    task: VideoTask
    _samples: list[Any] = field(default_factory=list)
    _made_at: int | None = None

    def on_start(self, trainer: TrainerView) -> None:
        from dstrainer.tasks.video.task import Request

        options, data = self.task.samples, self.task.val_data() or self.task.train_data()
        readable = filter(None, (_fetched(data, index) for index in range(len(data))))
        prompted = (self.task.requested(Request(prompt=prompt)) for prompt in options.prompts)
        self._samples = [*islice(readable, options.count), *prompted]

    def on_step_end(self, trainer: TrainerView, metrics: Mapping[str, float]) -> None:
        every = self.task.samples.every
        if trainer.step == trainer.total_steps or (every and trainer.step % every == 0):
            self._make(trainer)

    def on_log(self, trainer: TrainerView, record: Mapping[str, Any]) -> None:
        if "val_loss" in record:
            self._make(trainer)

    def _make(self, trainer: TrainerView) -> None:
        if self._made_at == trainer.step or not self._samples:
            return
        self._made_at, ranks, config = trainer.step, len(trainer.all_gather(None)), trainer.config
        has_ema_of = config.ema.decay or any(own.ema_decay for own in config.networks.values())
        with trainer.ema_weights() if has_ema_of else nullcontext():
            for first in range(0, len(self._samples), ranks):
                # Under ZeRO-3 a rank without a sample of its own must make the same calls.
                number = min(first + trainer.rank, len(self._samples) - 1)
                batch = to_device(self.task.collate([self._samples[number]]), self.task.device)
                videos, fps = trainer.call(partial(self.task.generate, batch=batch)), self.task.playing_fps
                files = {f"{number}-{name}": (as_mp4(each, fps), as_gif(each, fps)) for name, each in videos.items()}
                of_ranks = trainer.all_gather(files)
                if trainer.rank == 0:
                    _write(trainer, {name: pair for of_rank in of_ranks for name, pair in of_rank.items()})
        logger.info("Wrote sample videos to %s.", trainer.output_dir / "samples" / f"step-{trainer.step:08d}")


def _fetched(data: Any, index: int) -> Any:
    seed_host("sample video", index)
    try:
        return data[index]
    except UnreadableSample:
        return None


def _write(trainer: TrainerView, files: Mapping[str, tuple[bytes, bytes]]) -> None:
    from tensorboard.compat.proto.summary_pb2 import Summary

    from dstrainer.utils.tensorboard_events import EventFile

    # TensorBoard follows one file a folder, and torch's add_video needs moviepy.
    events = EventFile(trainer.output_dir / "tensorboard" / "samples")
    for name, (mp4, gif) in files.items():
        write_atomically(trainer.output_dir / "samples" / f"step-{trainer.step:08d}" / f"{name}.mp4", mp4)
        events.add(trainer.step, [Summary.Value(tag=f"samples/{name}", image=Summary.Image(encoded_image_string=gif))])
