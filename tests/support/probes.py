"""Callbacks that look into a run, or disturb it."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import deepspeed
import pytest
import torch

from cases import callback
from dstrainer import Callback
from dstrainer.checkpoint.formats.native import shard_file
from dstrainer.checkpoint.save import writer
from dstrainer.optim.moments import Moments


def probe(name, **init_args):
    return callback(f"probes.{name}", **init_args)


def gathered_weights(trainer):
    """What the forward pass reads, found through DeepSpeed and not through fragments."""
    named = {
        f"{network}/{name}": parameter
        for network, module in trainer.networks.items()
        for name, parameter in module.named_parameters()
    }
    with deepspeed.zero.GatheredParameters(list(named.values())):
        return {key: parameter.detach().cpu().clone() for key, parameter in named.items()}


def whole(values):
    return values.read(0, values.length).to("cpu", copy=True)


class Dump(Callback):
    """Each rank's live state at the start and the end."""

    def on_start(self, trainer):
        self._dump(trainer, "start")

    def on_step_end(self, trainer, metrics):
        if trainer.step in (trainer.total_steps, trainer.config.stop_at_step):
            self._dump(trainer, "end")

    def _dump(self, trainer, moment):
        run = trainer._run
        run.updater.barrier.wait_for_update()
        ema = run.updater.ema
        state = {
            "masters": [(each.key, each.offset, whole(each.master)) for each in run.engine.trained + run.engine.frozen],
            "ema": [(each.key, each.offset, whole(each.values)) for each in (ema.ranges if ema else [])],
            "moments": [
                (
                    each.key,
                    each.offset,
                    each.length,
                    each.moments.encoding,
                    each.moments.read(each.offset, each.stop).tensors,
                )
                for each in run.engine.trained
            ],
            "weights": gathered_weights(trainer),
            "buffers": {key: buffer.cpu() for key, buffer in run.engine.networks.buffers().items()},
            "steps": run.updater.optimizers.steps,
        }
        torch.save(state, trainer.output_dir / f"dump-{moment}-{trainer.step}-{trainer.rank}.pt")


def load_dump(folder, moment, step):
    """Masters and averages joined into whole tensors; moments as each rank held them; the rest from rank 0."""
    ranks = [torch.load(file) for file in sorted(folder.glob(f"dump-{moment}-{step}-*.pt"))]
    joined = ranks[0] | {"moments": [piece for rank in ranks for piece in rank["moments"]]}
    for kind in ("masters", "ema"):
        pieces = {}
        for key, offset, values in (piece for rank in ranks for piece in rank[kind]):
            pieces.setdefault(key, {})[offset] = values
        joined[kind] = {key: torch.cat([parts[offset] for offset in sorted(parts)]) for key, parts in pieces.items()}
    return joined


def assert_took_up_and_moved_on(folder, stopped, finished):
    """A run with Dump has started from all the state that it had when it stopped, and has learned since."""
    before, after = load_dump(folder, "end", stopped), load_dump(folder, "start", stopped)
    for kind in ("masters", "ema", "steps"):
        assert before[kind]
        torch.testing.assert_close(after[kind], before[kind], rtol=0, atol=0)
    # 8-bit blocks are cut anew on another world size.
    assert _moment_norms(after) == pytest.approx(_moment_norms(before), rel=0.05)
    last = load_dump(folder, "end", finished)["masters"]
    assert max((last[key].float() - after["masters"][key].float()).abs().max() for key in last) > 1e-4


def _moment_norms(dump):
    squares = torch.zeros(2)
    for _, offset, length, encoding, tensors in dump["moments"]:
        squares += torch.stack([each.square().sum() for each in Moments(encoding, offset, length, tensors).decode()])
    assert squares.all()
    return squares.sqrt().tolist()


@dataclass
class Counter(Callback):
    increment: int = 1

    def on_start(self, trainer):
        self.total = getattr(self, "total", 0)

    def on_step_end(self, trainer, metrics):
        self.total += self.increment
        trainer.log({f"counted_by_{self.increment}": self.total})

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


@dataclass
class At(Callback):
    """Does one thing on the last rank at the end of a step."""

    step: int
    action: str

    def on_step_end(self, trainer, metrics):
        if trainer.step == self.step and trainer.rank == torch.distributed.get_world_size() - 1:
            self._act(trainer)
        if trainer.step == self.step and self.action in ("STOP", "SAVE"):
            torch.distributed.barrier()

    def _act(self, trainer):
        if self.action.startswith("SIG"):
            os.kill(os.getpid(), signal.Signals[self.action])
        elif self.action in ("STOP", "SAVE"):
            (trainer.output_dir / self.action).touch()
        elif self.action == "dawdle":
            time.sleep(2 * trainer.config.peer_timeout)
        elif self.action == "raise":
            raise ZeroDivisionError("a bug in a callback")
        elif self.action == "mutate":
            trainer._run.checkpointer.saver._streamed.wait()
            trainer._run.engine.frozen[0].weight.add_(1.0)
        else:
            getattr(trainer, self.action)()


@dataclass
class Pause(Callback):
    seconds: float

    def on_step_end(self, trainer, metrics):
        time.sleep(self.seconds)


class BytesRead(Callback):
    """From this callback's making to the start of training, on the rank that read most."""

    def __init__(self):
        self.before = self._total()

    def on_start(self, trainer):
        trainer.log({"bytes_read": max(trainer._run.world.all_gather(self._total() - self.before))})

    def _total(self):
        return int(Path("/proc/self/io").read_text().split()[1])


class _WrapsTheWriter(Callback):
    def on_start(self, trainer):
        writer.write_shard = lambda path, tensors: self.write(trainer, path, tensors)

    def on_end(self, trainer):
        writer.write_shard = shard_file.write_shard


class SlowDisk(_WrapsTheWriter):
    def write(self, trainer, path, tensors):
        time.sleep(0.15)
        return shard_file.write_shard(path, tensors)


@dataclass
class FullDisk(_WrapsTheWriter):
    """From a step on, the last rank's writes fail as they do on a full disk."""

    step: int

    def write(self, trainer, path, tensors):
        if int(path.parent.name[6:14]) >= self.step and trainer.rank == torch.distributed.get_world_size() - 1:
            with Path("/dev/full").open("wb", buffering=0) as device:
                device.write(b"x")
        return shard_file.write_shard(path, tensors)


class FailsAloneInValidation(Callback):
    def on_start(self, trainer):
        def fail(module, inputs):
            if trainer.rank == 1 and not module.training:
                raise ZeroDivisionError("a bug in a callback")

        trainer.networks["student"].register_forward_pre_hook(fail)


class FailsWithEmaWeights(Callback):
    def on_step_end(self, trainer, metrics):
        before = gathered_weights(trainer)
        try:
            with trainer.ema_weights():
                trainer.evaluate()
                lent = gathered_weights(trainer)
                raise KeyError("in validation")
        except KeyError:
            after = gathered_weights(trainer)
        changed = [sum(not torch.equal(before[key], other[key]) for key in before) for other in (lent, after)]
        trainer.log({"changed_inside": changed[0], "changed_after": changed[1]})


@dataclass
class HeldOnce(Callback):
    """The first run to end this step stays there, with the step before it saved, and says so in the file `held`."""

    step: int

    def on_step_end(self, trainer, metrics):
        if trainer.step == self.step and not any(trainer.all_gather(Path("held").exists())):
            trainer._run.checkpointer.saver.finish()
            if trainer._run.checkpointer.saver.uploader:
                trainer._run.checkpointer.saver.uploader.drain()
            trainer.all_gather(None)
            Path("held").touch()
            time.sleep(600)


class Surroundings(Callback):
    """Logs what each rank has been given by its launcher."""

    def on_step_end(self, trainer, metrics):
        group = trainer._run.engine._deepspeed.optimizer.dp_process_group
        own = {
            "threads": torch.get_num_threads(),
            "cpus": len(os.sched_getaffinity(0)),
            "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "minutes": group._get_backend(torch.device("cpu")).options._timeout.total_seconds() / 60,
        }
        of_ranks = trainer.all_gather(own)
        trainer.log({name: [each[name] for each in of_ranks] for name in own})
