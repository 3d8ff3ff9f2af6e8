"""What the tests of lip sync share with their ranks: footage to dub, a scorer, and a callback that dubs."""

import gc
import json
import wave
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from dstrainer import Callback
from dstrainer.tasks.video.options import Request
from dstrainer.utils.devices import to_device
from videos import numbered, wan_options, write_video

FPS = 25
SAMPLES_PER_FRAME = 16_000 // FPS


def speakers(demo, style="wan", **options):
    data = {"data": str(demo / "speakers-train.txt"), "val_data": str(demo / "speakers-val.txt")}
    return wan_options(demo, style, **data, text_length=8) | options


def noisy_sound(frames):
    return np.random.default_rng(0).integers(-9000, 9000, frames * SAMPLES_PER_FRAME, np.int16)


def write_footage(folder, frames, sound_frames=None):
    """A video and its sound, under their names in a request."""
    video = write_video(folder / f"{frames}.mp4", numbered(frames), FPS)
    with wave.open(str(video.with_suffix(".wav")), "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(noisy_sound(sound_frames or frames).tobytes())
    return {"video": str(video), "audio": str(video.with_suffix(".wav"))}


def write_mask(path, side=32, mode="L"):
    """An L, which no box is: black in the lowest quarter, and in the left quarter of the lower half."""
    picture = np.full((side, side), 255, np.uint8)
    picture[3 * side // 4 :] = 0
    picture[side // 2 :, : side // 4] = 0
    Image.fromarray(picture).convert(mode).save(path)
    return str(path)


def loudness(pixels, sounds):
    """A score that differs from clip to clip."""
    return [5 * sound.std() + clip.mean() for clip, sound in zip(pixels, sounds, strict=True)]


@dataclass
class Dub(Callback):
    """After the last step on the simulated device, dub each footage and note its frames and the memory it took."""

    footage: list[dict[str, str]]

    def on_step_end(self, trainer, metrics):
        import simulated_device

        if trainer.step < trainer.total_steps:
            return
        task = trainer.task
        results = []
        for files in self.footage:
            batch = to_device(task.collate([task.requested(Request(**files))]), task.device)
            gc.collect()
            simulated_device.reset_peaks()
            before = simulated_device.counters()["memory"]["device"]
            video = trainer.call(partial(task.generate, batch=batch))["video"]
            peak = simulated_device.counters()["memory"]["device_peak"] - before
            results.append({"frames": video.shape[1], "peak": peak})
        Path(trainer.output_dir, f"dubbed-{trainer.rank}.json").write_text(json.dumps(results))
