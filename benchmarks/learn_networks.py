"""Do distillation, lip sync and motion codes work, on distributions that tiny networks can learn?

    python benchmarks/learn_networks.py [distill] [lips] [motion] [--seeds 0 1 2]

Each figure is from held-out data, and must be a fifth lower than its control with every seed. The exit status is 1 on
a miss.
"""

import argparse
import random
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import load_file

from dstrainer.config import NetworkConfig, OptimizerConfig
from dstrainer.data.video.encode import as_mp4
from dstrainer.demo import tiny_encoders
from dstrainer.demo.clips import speaker
from dstrainer.demo.tiny_wan import write_tiny_wan
from dstrainer.demo.write_folder import write_speakers
from dstrainer.models.sharded_loading import plain_context
from dstrainer.tasks import Distill, Motion, VideoFlow
from dstrainer.tasks.distill.options import Causal, LipSync
from dstrainer.tasks.distill.rollout import Conditions, roll_out
from dstrainer.tasks.motion.options import Augmentation, TransformerSize
from dstrainer.tasks.video import flow_matching
from large_llama import report
from tiny_runs import train, widen

Outcome = tuple[str, float, float]


def energy_distance(first: torch.Tensor, second: torch.Tensor) -> float:
    first, second = first.flatten(1), second.flatten(1)
    return (2 * torch.cdist(first, second).mean() - torch.pdist(first).mean() - torch.pdist(second).mean()).item()


def distill(folder: Path, seeds: list[int]) -> Iterator[Outcome]:
    """Tiles in four colours of varying brightness, all with one caption."""
    draws, colours = random.Random(0), torch.tensor([[220, 40, 40], [40, 200, 40], [50, 50, 220], [220, 220, 60]])
    tiles = torch.stack([colours[number % 4] * draws.uniform(0.8, 1.1) for number in range(512)]).byte()
    for number, tile in enumerate(tiles[:256]):
        Image.new("RGB", (8, 8), tuple(tile.tolist())).save(folder / f"{number}.png")
    (folder / "train.csv").write_text("\n".join(["video,prompt", *(f"{number}.png,tile" for number in range(256))]))
    clips = (tiles / 127.5 - 1).view(-1, 3, 1, 1, 1).expand(-1, -1, 1, 8, 8)
    widen(write_tiny_wan(folder / "wan", "2.1", clips[:23], captions=["tile"]), 2, patch_size=(1, 1, 1))
    shared: dict[str, Any] = {
        "model": str(folder / "wan"),
        "data": str(folder / "train.csv"),
        "cache": str(folder / "cache"),
    }
    shared |= {
        "num_frames": 1,
        "height": 8,
        "width": 8,
        "text_length": 2,
        "shift": 1.0,
        "times": "uniform",
        "prompt_dropout": 0,
    }
    for seed in seeds:
        run: dict[str, Any] = {"seed": seed}
        train(VideoFlow(**shared), teacher := folder / f"teacher-{seed}", 600, 32, 3e-3, **run)
        task = Distill(**shared, teacher=str(teacher / "final"), student_times=[0.999], guidance=1.0)
        run |= {
            "optimizer": OptimizerConfig(lr=1e-4, betas=(0.0, 0.99)),
            "networks": {"critic": NetworkConfig(lr=4e-4)},
        }
        train(task, student := folder / f"student-{seed}", 600, 32, 0, **run)
        held_out, given = task.family.vae.encode(clips[256:]), Conditions(task.clip_data.prompts.fixed("tile", 512))
        network, noises, shape = (
            task.build(plain_context(), only_to_sample=True)["student"],
            range(512),
            held_out.shape[1:],
        )
        with torch.no_grad():
            of_teacher = flow_matching.euler(
                partial(given.call, network), flow_matching.draw_noise(noises, shape, task.device), [1, 0]
            )
            network.load_state_dict(load_file(student / "final/student/diffusion_pytorch_model.safetensors"))
            of_student = roll_out(network, given, noises, shape, task.student_times, Causal())
        yield (
            "One-step energy distance, student beside teacher",
            *(energy_distance(x, held_out) for x in (of_student, of_teacher)),
        )


def rotated(batch: dict[str, list[Any]], name: str) -> dict[str, list[Any]]:
    """Each sample gets its neighbour's value."""
    return batch | {name: [*batch[name][1:], batch[name][0]]}


@dataclass(kw_only=True)
class ShuffledAudio(Distill):
    def validation_settings(self) -> list[str]:
        return ["right", "shuffled"]

    def batch_loss(self, networks: Any, batch: Any) -> Any:
        return super().batch_loss(networks, rotated(batch, "audio") if self.step.setting == "shuffled" else batch)


def lips(folder: Path, seeds: list[int]) -> Iterator[Outcome]:
    """The causal first stage, on faces whose mouths are open while a tone sounds."""
    draws = random.Random(0)
    scenes = write_speakers(folder, "train", [speaker(draws, 25) for _ in range(96)])
    write_speakers(folder, "val", [speaker(draws, 25) for _ in range(48)])
    widen(
        write_tiny_wan(
            folder / "wan", "2.1", torch.stack([scene.video[:, :9] for scene in scenes[:16]]), vae_steps=100
        ),
        4,
    )
    files = {"model": "wan", "data": "speakers-train.txt", "val_data": "speakers-val.txt", "cache": "cache"}
    options: dict[str, Any] = {name: str(folder / file) for name, file in files.items()}
    options |= {"num_frames": 13, "height": 32, "width": 32, "text_length": 2, "stage": "diffusion"}
    for seed in seeds:
        task = ShuffledAudio(**options, causal=Causal(enabled=True, chunk=2), lip_sync=LipSync(enabled=True))
        last = train(task, folder / f"run-{seed}", 1000, 8, 3e-3, seed=seed)[-1]
        yield "Loss with the right audio beside shuffled", last["val_loss/right"], last["val_loss/shuffled"]


@dataclass(kw_only=True)
class ShuffledCodes(Motion):
    def validation_settings(self) -> list[str]:
        return ["right", "shuffled"]

    def batch_loss(self, networks: Any, batch: Any) -> Any:
        return super().batch_loss(networks, rotated(batch, "clip") if self.step.setting == "shuffled" else batch)


def gliding_disc(draws: random.Random) -> torch.Tensor:
    """Eight frames of a disc that glides from one random place to another, and rests there."""
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, 16)] * 2, indexing="ij")
    way = (torch.arange(8) / 4).clamp(max=1)[:, None, None] ** 2
    down, across = (draws.uniform(-0.8, 0.8) * (1 - way) + draws.uniform(-0.8, 0.8) * way for _ in "yx")
    return (4 * (0.5 - torch.hypot(x - across, y - down))).clamp(-1, 1).expand(3, -1, -1, -1)


def write_gliding_discs(folder: Path) -> dict[str, Any]:
    """Write the clips and the pretrained models, and return Motion's options for them."""
    draws, clips = random.Random(0), []
    for split, count in (("train", 512), ("val", 64)):
        (folder / split).mkdir()
        for number in range(count):
            clips.append(gliding_disc(draws))
            (folder / split / f"{number}.mp4").write_bytes(as_mp4(clips[-1], 6))
    torch.manual_seed(0)
    tiny_encoders.write_tiny_dino(folder / "dino", patch_size=16)
    tiny_encoders.write_tiny_autoencoder(folder / "vae", torch.stack(clips[:512])[:, :, 0], 200)
    files = {"model": "dino", "vae": "vae", "data": "train", "val_data": "val"}
    options: dict[str, Any] = {name: str(folder / file) for name, file in files.items()}
    options |= {
        "extractor": TransformerSize(width=48, depth=2, heads=2),
        "generator": TransformerSize(width=64, depth=2, heads=2),
    }
    options |= {"height": 16, "width": 16, "code_size": 16, "clip_augmentation": Augmentation(brightness=(0.8, 1.2))}
    return options | {"pair_augmentation": Augmentation()}


def motion(folder: Path, seeds: list[int]) -> Iterator[Outcome]:
    options = write_gliding_discs(folder)
    for seed in seeds:
        task = ShuffledCodes(**options)
        # An extractor that learns too fast collapses before its codes are of any use: see code_collapse.py.
        slow = {"extractor": NetworkConfig(lr=1e-4)}
        last = train(task, folder / f"run-{seed}", 1400, 8, 2e-3, seed=seed, networks=slow)[-1]
        yield "Loss with the right codes beside shuffled", last["val_loss/right"], last["val_loss/shuffled"]


def main() -> int:
    experiments, verdicts = {each.__name__: each for each in (distill, lips, motion)}, []
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(experiments))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder:
            for title, figure, control in experiments[name](Path(folder), arguments.seeds):
                verdicts.append(
                    report(
                        {f"{title}: {figure:.3f}, {control:.3f}, {figure / control - 1:+.0%}": figure <= 0.8 * control}
                    )
                )
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
