"""Does --task.code_norm keep Motion's codes from collapsing?

    python benchmarks/code_collapse.py [--seeds 0 1 2] [--steps 700] [--extractor_lr 2e-3 1e-2]

It trains on the gliding discs of learn_networks.py, with and without the norm, and with an extractor that learns as
fast as the generator, or five times as fast. The loop is plain PyTorch on samples that are decoded once, which is
several times faster than a run at this size. The figures are from held-out clips:

- spread: the codes' standard deviation between clips, as a share of their root mean square. Collapsed codes have none.
- the loss with each clip's own codes, and with its neighbour's. Codes that are of no use give the same.
"""

import argparse
import random
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dstrainer.models.sharded_loading import plain_context
from dstrainer.tasks import Motion
from dstrainer.utils.seeding import seed_host
from learn_networks import rotated, write_gliding_discs

BATCH_SIZE = 8
GENERATOR_LR = 2e-3

Sample = dict[str, Any]


def decoded(task: Motion, data: Any) -> list[Sample]:
    samples = []
    for index in range(len(data)):
        seed_host("collapse", index)
        sample = data[index]
        (latents,) = task._autoencoder.encode_each([sample["targets"]], task.device)
        samples.append(sample | {"latents": latents})
    return samples


def train(task: Motion, samples: list[Sample], seed: int, steps: int, extractor_lr: float) -> dict[str, Any]:
    networks = task.build_networks(replace(plain_context(), seed=seed))
    groups = []
    parameters = []
    for name, lr in (("extractor", extractor_lr), ("generator", GENERATOR_LR)):
        trained = [each for each in networks[name].parameters() if each.requires_grad]
        groups.append({"params": trained, "lr": lr})
        parameters += trained
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0, fused=True)
    peaks = [extractor_lr, GENERATOR_LR]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, peaks, steps, pct_start=0.05, cycle_momentum=False)
    draws = random.Random(seed)
    for _ in range(steps):
        chosen = [sample | {"seed": draws.getrandbits(62)} for sample in draws.sample(samples, BATCH_SIZE)]
        loss = task.batch_loss(networks, task.collate(chosen)).total / BATCH_SIZE
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return networks


@torch.no_grad()
def describe(task: Motion, networks: dict[str, Any], samples: list[Sample]) -> str:
    batch = task.collate(samples)
    codes = networks["extractor"](torch.stack(batch["clip"]))
    spread = codes.std(0).mean() / codes.square().mean().sqrt()
    right = task.batch_loss(networks, batch).total / len(samples)
    shuffled = task.batch_loss(networks, rotated(batch, "clip")).total / len(samples)
    return f"spread {spread:.4f}, loss {right:.3f} with the right codes and {shuffled:.3f} with shuffled ones"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=700)
    parser.add_argument("--extractor_lr", type=float, nargs="+", default=[GENERATOR_LR, 5 * GENERATOR_LR])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options = write_gliding_discs(Path(folder))
        task = Motion(**options)
        training, validation = (decoded(task, data) for data in task.data_sets)
        for lr in arguments.extractor_lr:
            for seed in arguments.seeds:
                for code_norm in (False, True):
                    task = Motion(**options, code_norm=code_norm)
                    networks = train(task, training, seed, arguments.steps, lr)
                    figures = describe(task, networks, validation)
                    print(f"Extractor's rate {lr:g}, seed {seed}, code_norm {code_norm}: {figures}", flush=True)


if __name__ == "__main__":
    main()
