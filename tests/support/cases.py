"""Run many `dstrainer train` commands in one launch, since starting the ranks takes longer than training."""

import functools
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from dstrainer import TrainingError, UserError
from dstrainer.cli import command_parser
from dstrainer.cli.train import make_trainer
from forking import run_forked_ranks
from launching import run_ranks
from preloading import preload


def words(options):
    """A command line, from options by name."""
    spelt = {
        name: str(v) if isinstance(v, str | Path) else json.dumps(v) for name, v in options.items() if v is not None
    }
    return [f"--{name}={value}" for name, value in spelt.items()]


def callback(class_path, **init_args):
    return {"class_path": class_path, "init_args": init_args}


@functools.cache
def _train_parser():
    """Building it takes a fifth of a tiny run."""
    return command_parser("train")


def train_here(options, *callbacks):
    """In this process, as one of the ranks or alone."""
    trainer = make_trainer(_train_parser(), words(options))
    trainer._user_callbacks += callbacks
    return trainer.fit()


def train_on_ranks(world_size, cases, scratch, *, device="cpu", **env):
    """Each case's outcome, or the message of its error. Cases run in order, on "cpu", "sim" or "cuda"."""
    scratch.mkdir(parents=True, exist_ok=True)
    plan = scratch / "cases.json"
    plan.write_text(json.dumps(list(cases), default=str))
    if env or device != "cpu":
        # The libraries read some variables, and choose their device, as they are imported.
        run_ranks(world_size, [__file__, plan], device=device, **env)
    else:
        run_forked_ranks(world_size, [__file__, plan], scratch)
    outcomes = [json.loads(plan.with_suffix(f".{rank}").read_text()) for rank in range(world_size)]
    assert all(of_rank == outcomes[0] for of_rank in outcomes), outcomes
    return outcomes[0]


def train_all(world_size, cases, scratch, *, device="cpu", **env):
    outcomes = train_on_ranks(world_size, cases, scratch, device=device, **env)
    assert set(outcomes) <= {"finished", "stopped"}, outcomes


DIFFUSERS_LORA = "pytorch_lora_weights.safetensors"


@dataclass
class RunLog:
    folder: Path

    @property
    def records(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    @property
    def text(self):
        return (self.folder / "train.log").read_text()

    @property
    def checkpoints(self):
        return sorted(int(path.name[5:]) for path in (self.folder / "checkpoints").glob("step-*"))

    def column(self, name):
        return [record[name] for record in self.records if name in record]

    def steps_with(self, name):
        return [record["step"] for record in self.records if name in record]

    def checkpoint(self, step):
        return self.folder / "checkpoints" / f"step-{step:08d}"

    def weights(self, name="final"):
        from safetensors.torch import load_file

        # That one is a second spelling of an adapter.
        (file,) = set((self.folder / name).glob("*.safetensors")) - {self.folder / name / DIFFUSERS_LORA}
        return load_file(file)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def _for_this_rank(options):
    """`disks` names a working folder for each rank, so that a relative path means another disk on each."""
    if disks := options.pop("disks", None):
        Path(mine := disks[int(os.environ["RANK"])]).mkdir(exist_ok=True)
        os.chdir(mine)
    return options


def main(plan):
    preload()
    outcomes = []
    for options in json.loads(plan.read_text()):
        print("case:", options, flush=True)
        try:
            outcomes.append(train_here(_for_this_rank(options)))
        except (UserError, TrainingError) as error:
            outcomes.append(f"{type(error).__name__}: {error}")
    plan.with_suffix(f".{torch.distributed.get_rank()}").write_text(json.dumps(outcomes))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[-1]))
