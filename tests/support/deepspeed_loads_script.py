"""Stock DeepSpeed loads each universal folder FOLDER/SOURCE-STAGE, and records its state before and after a step."""

import sys
from pathlib import Path

import torch

from deepspeed_runs import make_config, make_engine, record, start, train
from odd_model import OddModel


def load_and_step(folder, stage):
    model = OddModel(seed=9)
    model.frozen = OddModel().frozen
    config = make_config(stage, zero={"sub_group_size": 300}, checkpoint={"load_universal": True})
    engine = make_engine(
        model, config, lr_scheduler=lambda inner: torch.optim.lr_scheduler.LambdaLR(inner, lambda _: 1)
    )
    engine.load_checkpoint(*((folder.parent, folder.name) if stage == 1 else (folder,)))
    assert (engine.global_steps, engine.global_samples, engine.lr_scheduler.last_epoch) == (2, 12, 2)
    record(engine, f"{folder}-loaded.pt")
    train(engine, [2])
    record(engine, f"{folder}-stepped.pt")


if __name__ == "__main__":
    start()
    for path in map(Path, sys.argv[1:]):
        load_and_step(path, int(path.name[-1]))
