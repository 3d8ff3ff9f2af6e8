"""The folder that `dstrainer demo-data` makes."""

import csv
import logging
import random
import tarfile
import wave
from collections.abc import Sequence
from pathlib import Path

import torch

from dstrainer.data.video.encode import as_mp4
from dstrainer.demo import tiny_encoders
from dstrainer.demo.clips import FPS, SAMPLE_RATE, Scene, moving_shape, speaker
from dstrainer.demo.tiny_wan import write_tiny_wan

logger = logging.getLogger(__name__)

VAE_STEPS = 120


def write_demo(folder: Path, sizes: tuple[int, int] = (96, 8), vae_steps: int = VAE_STEPS) -> None:
    """Write the clips and the tiny models. `sizes` are the numbers of training and validation clips of each kind."""
    rng = random.Random(0)
    scenes: list[Scene] = []
    for split, size in zip(("train", "val"), sizes, strict=True):
        scenes += write_shapes(folder, split, [moving_shape(rng) for _ in range(size)])
        speakers = write_speakers(folder, split, [speaker(rng) for _ in range(size)])
        scenes += speakers[: size // 4]
    logger.info("Fitting the tiny autoencoders to the clips.")
    every_other_frame = [scene.video[:, 0:17:2] for scene in scenes]
    middle_frames = [scene.video[:, 4:13] for scene in scenes]
    clips = torch.stack(every_other_frame + middle_frames)
    captions = [scene.caption for scene in scenes]
    write_tiny_wan(folder / "wan", "2.1", clips, captions=captions, vae_steps=vae_steps)
    write_tiny_wan(folder / "wan-2.2", "2.2", clips, captions=captions)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        tiny_encoders.write_tiny_dino(folder / "dinov2")
        tiny_encoders.write_tiny_wav2vec2(folder / "wav2vec2")
        tiny_encoders.write_tiny_autoencoder(folder / "image-vae", clips[:, :, 0], 2 * vae_steps)
    logger.info("Wrote %s.", folder)


def write_shapes(folder: Path, split: str, scenes: Sequence[Scene]) -> Sequence[Scene]:
    """Write the clips and their depth maps with a manifest, and the clips again as a tar shard."""
    (folder / "clips").mkdir(parents=True, exist_ok=True)
    with (folder / f"{split}.csv").open("w", newline="") as file, tarfile.open(folder / f"{split}.tar", "w") as shard:
        manifest = csv.writer(file)
        manifest.writerow(["video", "depth", "prompt"])
        for number, scene in enumerate(scenes):
            video = f"clips/{split}-{number}.mp4"
            depth = f"clips/{split}-{number}-depth.mp4"
            (folder / video).write_bytes(as_mp4(scene.video, FPS))
            (folder / depth).write_bytes(as_mp4(scene.companion, FPS))
            manifest.writerow([video, depth, scene.caption])
            shard.add(folder / video, video)
    return scenes


def write_speakers(folder: Path, split: str, scenes: Sequence[Scene]) -> Sequence[Scene]:
    """Write a folder for each speaker, as lip sync reads them, and a list of the folders."""
    names = [f"speakers/{split}-{number}" for number in range(len(scenes))]
    for name, scene in zip(names, scenes, strict=True):
        (folder / name).mkdir(parents=True)
        (folder / name / "sub_clip.mp4").write_bytes(as_mp4(scene.video, FPS))
        (folder / name / "prompt.txt").write_text(f"{scene.caption}\n")
        with wave.open(str(folder / name / "audio.wav"), "wb") as sound:
            sound.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
            sound.writeframes((scene.companion * 32767).short().numpy().tobytes())
    (folder / f"speakers-{split}.txt").write_text("".join(f"{name}\n" for name in names))
    return scenes
