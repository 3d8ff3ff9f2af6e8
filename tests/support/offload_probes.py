"""Tasks and callbacks that would show a stale weight, or that make the update or the drive fail."""

import errno
import os
import threading
import time
from dataclasses import dataclass

import deepspeed

from dstrainer import Callback
from dstrainer.update.window_update import WindowUpdate
from toy_task import Toy


class Reaching(Toy):
    """Reads a weight through a reference of its own, before any module runs."""

    def build_networks(self, context):
        networks = super().build_networks(context)
        self.gain = networks["student"].gain
        return networks

    def loss(self, networks, batch):
        return super().loss(networks, batch * self.gain.detach().float())


class FromFp16(Toy):
    def build_networks(self, context):
        return {name: network.half().float() for name, network in super().build_networks(context).items()}


class _Patches(Callback):
    def patch(self, owner, name, replacement):
        self._undo = (owner, name, getattr(owner, name))
        setattr(owner, name, replacement)

    def on_end(self, trainer):
        setattr(*self._undo)


@dataclass
class SlowUpdate(_Patches):
    """Each window takes this long, so that whatever does not wait for it reads the old weights."""

    seconds: float = 0.003

    def on_start(self, trainer):
        step = WindowUpdate._step
        self.order = []

        def slow(update, window, fetched):
            time.sleep(self.seconds)
            self.order += [piece.fragment.key for piece in window]
            step(update, window, fetched)

        self.patch(WindowUpdate, "_step", slow)

    def on_step_end(self, trainer, metrics):
        if trainer.step == trainer.total_steps:
            trainer._run.updater.barrier.wait_for_update()
            last_update = list(dict.fromkeys(reversed(self.order)))[::-1]
            (trainer.output_dir / f"order-{trainer.rank}.txt").write_text("\n".join(last_update))


class LogsWeights(Callback):
    """Reads the weights as a user's callback would, with EMA weights in between, and those twice over."""

    def on_start(self, trainer):
        self.parameters = [each for network in trainer.networks.values() for each in network.parameters()]

    def on_step_end(self, trainer, metrics):
        if trainer.step % 2:
            with deepspeed.zero.GatheredParameters(self.parameters):
                trainer.log({"weight_sum": sum(each.detach().cpu().double().sum() for each in self.parameters).item()})
        elif trainer.step == 4:
            with trainer.ema_weights(), trainer.ema_weights():
                trainer.log({"weight_sum": trainer.evaluate()["loss"]})


@dataclass
class FailingDrive(_Patches):
    """`os.preadv` or `os.pwritev` fails for the state on disk, from the update after this step on."""

    call: str
    step: int

    def on_start(self, trainer):
        original = getattr(os, self.call)
        self.has_failed = False

        def failing(*arguments):
            if self.has_failed and threading.current_thread().name.startswith("dstrainer-"):
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return original(*arguments)

        self.patch(os, self.call, failing)

    def on_step_end(self, trainer, metrics):
        if trainer.step == self.step:
            trainer._run.updater.barrier.wait_for_update()
            self.has_failed = True
