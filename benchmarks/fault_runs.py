"""The tiny run that faults.py disturbs. Ranks are forked, since importing would take longer than training."""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import random
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

STEPS, SAVE_EVERY = 4, 2
# Outcomes other than an errno, as in fault_shim.c.
KILL, SHORT, EMPTY = -1, -2, -3
WORKER_ERROR = "the worker was made to fail"
_TIMEOUT_SECONDS = 120
# How long a launcher leaves the other ranks once one has failed.
_GRACE_SECONDS = 3.0
# With state on disk they must end by themselves, also on a busy machine.
_GRACE_SECONDS_ON_DISK = 30.0
# By world size.
_STAGES = {1: 2, 2: 3}
_MEASURED = ("_seconds", "_per_second", "_bytes")


@dataclass(frozen=True)
class Trap:
    """On that rank, the nth operation whose line matches the pattern has the outcome. If it lasts, so do later ones."""

    rank: int
    pattern: str
    nth: int
    outcome: int
    lasts: bool = False


@dataclass
class Launch:
    statuses: list[int]
    output: str
    # Of each rank, as lines "NAME PATH".
    operations: list[list[str]]
    seconds: float


def write_inputs(folder: Path) -> None:
    """An fp32 Llama with dropout, and rows of unequal length."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 160, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, attention_dropout=0.1)).save_pretrained(folder / "model")
    draw = random.Random(0)
    rows = [{"input_ids": draw.choices(range(64), k=draw.randint(3, 9))} for _ in range(10)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@dataclass(frozen=True)
class Setup:
    """In all of them the masters are split, and the update is overlapped."""

    ranks: int
    state_on_disk: bool = False
    # With state on disk: whether the workers of two ranks exchange masters, or are independent.
    ema_placement: str = "rank0"

    @property
    def name(self) -> str:
        return f"{self.ranks}-disk-{self.ema_placement}" if self.state_on_disk else str(self.ranks)


@dataclass
class TinyRun:
    """`disk` holds all that the run writes: its folder, the token cache, and the folder for state."""

    inputs: Path
    scratch: Path
    setup: Setup

    @property
    def ranks(self) -> int:
        return self.setup.ranks

    @property
    def disk(self) -> Path:
        return self.scratch / "disk"

    @property
    def folder(self) -> Path:
        return self.disk / "run"

    @property
    def offload_dir(self) -> Path:
        return self.disk / "offload"

    def launch(
        self, *options: str, trap: Trap | None = None, meanwhile: Callable[[list[int]], None] | None = None
    ) -> Launch:
        """`meanwhile` gets the ranks' process ids."""
        self.disk.mkdir(parents=True, exist_ok=True)
        zero = {"stage": _STAGES[self.ranks], "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 10_000}
        (self.scratch / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
        started, port = time.monotonic(), _free_port()
        for file in self.scratch.glob("*.txt"):
            file.unlink()
        pids = [self._fork(rank, port, options, trap) for rank in range(self.ranks)]
        if meanwhile:
            meanwhile(pids)
        statuses = _wait(pids, _GRACE_SECONDS_ON_DISK if self.setup.state_on_disk else _GRACE_SECONDS)
        traces = [self.scratch / f"operations-{rank}.txt" for rank in range(self.ranks)]
        operations = [trace.read_text().splitlines() if trace.exists() else [] for trace in traces]
        output = "".join(file.read_text() for file in sorted(self.scratch.glob("output-*.txt")))
        return Launch(statuses, output, operations, time.monotonic() - started)

    def results(self) -> dict[str, Any]:
        """The exports' bytes, and the log without what was timed."""
        exports = {str(file.relative_to(self.folder)): file.read_bytes() for file in self.folder.glob("final*/*")}
        records = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        log = [{name: value for name, value in each.items() if not name.endswith(_MEASURED)} for each in records]
        return exports | {"metrics.jsonl": log}

    def checkpoints(self) -> list[int]:
        return sorted(int(path.name.removeprefix("step-")) for path in self.folder.glob("checkpoints/step-*"))

    def leftover_state(self) -> list[str]:
        """What still takes space in the folder for state: files, and unnamed ones that some process holds open."""
        found = [str(file) for file in self.offload_dir.glob("*")]
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                held = map(os.readlink, Path(f"/proc/{process.pid}/fd").iterdir())
                found += [path for path in held if path.startswith(str(self.offload_dir))]
        return found

    def import_what_a_run_needs(self) -> None:
        """So that later ranks inherit it. A run in this process would leave threads behind."""
        self.launch()
        for name in (self.scratch / "modules.txt").read_text().split():
            with contextlib.suppress(Exception):
                importlib.import_module(name)

    def prepare_for_forking(self, setups: list[Setup]) -> None:
        import cpuinfo
        import torch

        from dstrainer import cli

        # Parsing the options would take half of a launch, and touches no file of the run.
        parser, parse_job = cli.command_parser("train"), cli.train.parse_job
        commands = {tuple(replace(self, setup=setup)._arguments()[1:]) for setup in setups}
        jobs = {words: parse_job(parser, list(words)) for words in commands}
        cli.command_parser = lambda name: parser
        cli.train.parse_job = lambda parser, words: jobs.get(tuple(words)) or parse_job(parser, words)
        # DeepSpeed would start a process to ask for it.
        processor = cpuinfo.get_cpu_info()
        cpuinfo.get_cpu_info = lambda: processor
        # Each rank would spend longer generating oneDNN's kernels than it does training.
        torch.backends.mkldnn.enabled = False
        # DeepSpeed collects garbage as it starts, which would copy every inherited page.
        gc.freeze()

    def _arguments(self) -> list[str]:
        options = {
            "task.model": self.inputs / "model",
            "task.data": self.inputs / "rows.jsonl",
            "task.val_data": self.inputs / "rows.jsonl",
            "task.pack": "false",
            "output_dir": self.folder.relative_to(self.scratch),
            "deepspeed": "ds.json",
            "precision": "bf16",
            "max_steps": STEPS,
            "global_batch_size": 4,
            "micro_batch_size": 2,
            "optimizer.lr": 0.01,
            "optimizer.groups": '[{pattern: "*embed_tokens*", frozen: true}]',
            "ema.decay": 0.9,
            "validation.every": SAVE_EVERY,
            "validation.max_samples": 2,
            "checkpoint.every": SAVE_EVERY,
            "checkpoint.keep": 1,
        }
        if self.setup.state_on_disk:
            options["offload_dir"] = self.offload_dir.relative_to(self.scratch)
            options["ema.placement"] = self.setup.ema_placement
            # So that the EMA is read for a swap too.
            options["validation.weights"] = "both"
        return ["train", *(f"--{name}={value}" for name, value in options.items())]

    def _fork(self, rank: int, port: int, options: tuple[str, ...], trap: Trap | None) -> int:
        sys.stdout.flush()
        if pid := os.fork():
            return pid
        status = 1
        try:
            status = self._be_rank(rank, port, options, trap)
        except KeyboardInterrupt:
            status = 130
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(status)

    def _be_rank(self, rank: int, port: int, options: tuple[str, ...], trap: Trap | None) -> int:
        from dstrainer.cli import program

        output = os.open(self.scratch / f"output-{rank}.txt", os.O_WRONLY | os.O_CREAT)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.chdir(self.scratch)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": self.ranks, "LOCAL_WORLD_SIZE": self.ranks}
        others = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "DSTRAINER_CACHE": self.disk / "cache"}
        os.environ.update({name: str(value) for name, value in (place | others).items()})
        trace = os.open(self.scratch / f"operations-{rank}.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        own = trap if trap and trap.rank == rank else Trap(rank, "^$", 0, 0)
        ctypes.CDLL(None).arm(f"{self.disk}/".encode(), own.pattern.encode(), own.nth, own.outcome, own.lasts, trace)
        if self.setup.state_on_disk:
            _announce_work()
        sys.argv[1:] = [*self._arguments(), *options]
        status = program()
        (self.scratch / "modules.txt").write_text("\n".join(sys.modules))
        return status


def _announce_work() -> None:
    """Make each window of an update, and each of the EMA's, an operation that a trap can catch on the worker."""
    from dstrainer.update import ema
    from dstrainer.update.window_update import WindowUpdate

    def announced(operation: bytes, function: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            if threading.current_thread().name == "dstrainer-update" and ctypes.CDLL(None).announce(operation):
                raise RuntimeError(WORKER_ERROR)
            function(*arguments)

        return call

    WindowUpdate._step = announced(b"window", WindowUpdate._step)
    ema.NetworkEma.count_update = announced(b"ema", ema.NetworkEma.count_update)


def _free_port() -> int:
    """Below the range from which gloo takes its own."""
    while True:
        port = random.SystemRandom().randrange(10000, 30000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def _wait(pids: list[int], grace_seconds: float) -> list[int]:
    """As a launcher does: once a rank has been killed, or soon after it has failed, so are the others."""
    statuses: dict[int, int] = {}
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while running := [pid for pid in pids if pid not in statuses]:
        for pid in running:
            if time.monotonic() > deadline:
                os.kill(pid, signal.SIGKILL)
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                statuses[pid] = os.waitstatus_to_exitcode(status)
                if statuses[pid]:
                    deadline = min(deadline, time.monotonic() + (grace_seconds if statuses[pid] > 0 else 0))
        time.sleep(0.005)
    return [statuses[pid] for pid in pids]
