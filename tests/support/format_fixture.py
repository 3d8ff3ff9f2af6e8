"""Makes fixtures/checkpoints/version-N for a new format version. A released version's must never be made again."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from cases import RunLog, train_all
from dstrainer import Task
from dstrainer.checkpoint.formats.native.index import VERSION
from dstrainer.checkpoint.locate import open_source
from probes import probe

OPTIONS = {"task": "format_fixture.Tiny", "max_steps": 5, "precision": "fp32", "optimizer.lr": 0.01, "ema.decay": 0.9}
VARIANTS = {
    "host8": {"deepspeed": "zero3_offload", "ema.placement": "sharded"},
    "bnb8": {"deepspeed": "zero2"},
    "came": {"deepspeed": "zero0", "optimizer.name": "came"},
}


class Tiny(Task):
    def build_networks(self, context):
        model = nn.Sequential(nn.Linear(2, 65).requires_grad_(False), nn.Linear(65, 65), nn.Tanh(), nn.Linear(65, 65))
        model[3].weight = model[1].weight
        model.register_buffer("counts", torch.arange(3))
        return {"model": model}

    def train_data(self):
        return torch.linspace(-1, 1, 40).view(20, 2)

    def count(self, batch):
        return len(batch)

    def loss(self, networks, batch):
        return (networks["model"](batch) - batch[:, :1]).square().sum()

    def save_config(self, name, network, folder):
        (folder / "config.json").write_text('{"width": 65}\n')


def read_everything(source):
    """Every seventh value, which keeps the stored copy small."""
    values = {}
    for key, info in source.tensors.items():
        values[key] = source.read(key, 0, info.numel)
        values[f"{key} ema"] = source.read(key, 0, info.numel, ema=True)
        for piece in source.read_moments(key, 0, info.numel) if info.encoding else ():
            moments = piece.tensors if info.encoding == "came" else dict(enumerate(piece.decode()))
            values |= {f"{key} {piece.offset} {name}": moment for name, moment in moments.items()}
    return {name: value[::7].clone(memory_format=torch.contiguous_format) for name, value in values.items()}


def make(folder):
    with tempfile.TemporaryDirectory() as scratch:
        shared = OPTIONS | {"checkpoint.every": 2, "callbacks": [probe("Counter")]}
        # A relative folder keeps the paths of this machine out of the index.
        with contextlib.chdir(scratch):
            train_all(2, [shared | options | {"output_dir": name} for name, options in VARIANTS.items()], Path(scratch))
        for name in VARIANTS:
            run = RunLog(Path(scratch, name))
            shutil.copytree(run.checkpoint(2), RunLog(folder / name).checkpoint(2))
            later = {"later losses": torch.tensor(run.column("loss")[2:])}
            save_file(read_everything(open_source(folder / name)) | later, folder / name / "expected.safetensors")


if __name__ == "__main__":
    make(Path(__file__).absolute().parents[1] / "fixtures" / "checkpoints" / f"version-{VERSION}")
