"""A seeded campaign of faults over tiny runs on 1 and 2 ranks. It needs a C compiler.

    python benchmarks/faults.py [--only files|state] [--sample 30] [--state-faults 69] [--seed 0]

Files: each file-system operation of a save, a prune, a cache write and an export is met in turn by a kill, a full disk
and an I/O error: on one rank by all three, and on two by one that the seed chooses. A sample of the operations on the
logs and locks is too. Signals come at random moments, and stored files are cut or have a bit flipped.

State: with the state on disk, the same three meet the opening and reserving of its file, and a sample of its reads and
writes, which are also cut short. The update's worker raises an exception, or is killed. Every rank must end by itself
with the right status, there must be one message, and no space may stay taken.

After each fault the same command must go on from the newest checkpoint, and end with the unbroken run's weights, EMA
and log, bit for bit. Only the worker's exception may end in a traceback. The exit status is 1 on a failure.
"""

import argparse
import errno
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

from fault_runs import EMPTY, KILL, SAVE_EVERY, SHORT, WORKER_ERROR, Launch, Setup, TinyRun, Trap, write_inputs

# Patterns of an operation's line, which the C library and Python must both understand.
EVERY_OPERATION = {
    "save": r"^(open|write|fsync|link|mkdir|rename) run/checkpoints(/\.step.*)?$",
    "prune": r"^(rename run/checkpoints/step|unlink run/checkpoints/)",
    "cache write": r"^[a-z]+ cache",
    "export": r"^[a-z]+ run/\.?final",
}
BOOKKEEPING = r"^[a-z]+ run/(\.?(config|ds_config|metrics|lock|lease|disk)|train|tensorboard)"
OUTCOMES = {"kill": KILL, "no space": errno.ENOSPC, "I/O error": errno.EIO}
TRANSFER_OUTCOMES = OUTCOMES | {"short": SHORT, "no bytes": EMPTY}
WORKER_OUTCOMES = {"exception": errno.EINVAL, "kill": KILL}
# For each place, its pattern, its outcomes, and the exit status and the words with which an error there ends the run.
STATE_PLACES = {
    "state read": (r"^pread offload/", TRANSFER_OUTCOMES, 1, "Reading the optimizer's state in"),
    "state write": (r"^pwrite offload/", TRANSFER_OUTCOMES, 1, "Writing the optimizer's state in"),
    "worker, update": (r"^window worker", WORKER_OUTCOMES, 1, WORKER_ERROR),
    "worker, EMA": (r"^ema worker", WORKER_OUTCOMES, 1, WORKER_ERROR),
    "state open": (r"^open offload", OUTCOMES, 2, "Cannot keep state in"),
    "state reserve": (r"^fallocate offload/", OUTCOMES, 2, "Cannot reserve"),
    "state at resume": (r"^p(read|write) offload/", OUTCOMES, 1, "the optimizer's state in"),
}
FILE_SETUPS = [Setup(1), Setup(2)]
STATE_SETUPS = [Setup(2, True), Setup(1, True), Setup(2, True, "sharded")]
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP, signal.SIGKILL)
# For each world size.
BOOKKEEPING_FAULTS, SIGNAL_FAULTS, DAMAGE_FAULTS = 40, 40, 30
TARGET = 1000
ENVIRONMENT = {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}


class Failure(Exception):
    pass


@dataclass
class Baseline:
    """The unbroken run, and one that has stopped with two checkpoints, if a fault needs that."""

    unbroken: Launch
    results: dict[str, Any]
    stopped: Path | None


@dataclass(frozen=True)
class Fault:
    setup: Setup
    place: str
    kind: str

    def strike(self, run: TinyRun, baseline: Baseline) -> Launch | None:
        """The launch that met it, if one did."""
        raise NotImplementedError

    def has_struck(self, launch: Launch | None) -> bool:
        return True

    def check_end(self, run: TinyRun, launch: Launch) -> None:
        if "Traceback" in launch.output or not set(launch.statuses) <= {0, 1, 2, 75, -signal.SIGKILL}:
            raise Failure(f"the fault gave {launch.statuses}:\n{launch.output}")


@dataclass(frozen=True)
class FailedOperation(Fault):
    trap: Trap

    def strike(self, run: TinyRun, baseline: Baseline) -> Launch:
        return run.launch(trap=self.trap)

    def has_struck(self, launch: Launch | None) -> bool:
        # Either rank may be the one that writes the cache.
        return launch is not None and "FAULT" in launch.operations[self.trap.rank]


@dataclass(frozen=True)
class StateFault(FailedOperation):
    def strike(self, run: TinyRun, baseline: Baseline) -> Launch:
        if self.place == "state at resume":
            copy_stopped_run(run, baseline)
        return super().strike(run, baseline)

    def check_end(self, run: TinyRun, launch: Launch) -> None:
        _, _, status, words = STATE_PLACES[self.place]
        status = {KILL: -signal.SIGKILL, SHORT: 0}.get(self.trap.outcome, status)
        if self.trap.outcome == errno.ENOSPC and "error: Cannot write" in launch.output:
            # The disk stays full, and the log has met that before the loop has met the worker's error.
            words = "error: Cannot write"
        statuses = set(launch.statuses)
        messages = len(re.findall(r"^error", launch.output, re.MULTILINE))
        if self.trap.outcome == KILL:
            # A peer may notice before the launcher does.
            is_right = statuses - {1} == {status} and "Traceback" not in launch.output
        else:
            is_right = statuses == {status} and messages == launch.output.count(words) == int(status > 0)
            is_right &= launch.output.count("Traceback") == int(words == WORKER_ERROR)
        if not is_right:
            raise Failure(f"the fault gave {launch.statuses}:\n{launch.output}")
        if leftover := run.leftover_state():
            raise Failure(f"it has left {leftover}")


@dataclass(frozen=True)
class Signal(Fault):
    rank: int
    # As a share of the unbroken run's file-system operations, since its time depends on the machine's load.
    moment: float

    def strike(self, run: TinyRun, baseline: Baseline) -> Launch:
        def send(pids: list[int]) -> None:
            due = self.moment * sum(len(line) + 1 for line in baseline.unbroken.operations[0])
            trace, deadline = run.scratch / "operations-0.txt", time.monotonic() + 60
            while not (trace.exists() and trace.stat().st_size >= due) and time.monotonic() < deadline:
                time.sleep(0.001)
            time.sleep(random.Random(self.moment).uniform(0, 0.02))
            os.kill(pids[self.rank], signal.Signals[self.kind])

        launch = run.launch(meanwhile=send)
        if self.kind != "SIGKILL":
            last = max(record["step"] for record in run.results()["metrics.jsonl"])
            if set(launch.statuses) not in ({0}, {75}) or run.checkpoints()[-1] != last:
                raise Failure(f"the stop gave {launch.statuses} at step {last}, and saved {run.checkpoints()}")
        return launch


@dataclass(frozen=True)
class Damage(Fault):
    file: str
    # As a share of its size.
    position: float

    def strike(self, run: TinyRun, baseline: Baseline) -> None:
        copy_stopped_run(run, baseline)
        content = bytearray((run.disk / self.file).read_bytes())
        byte, bit = divmod(int(self.position * 8 * len(content)), 8)
        content[byte] ^= 1 << bit
        (run.disk / self.file).write_bytes(content[:byte] if self.kind == "cut" else content)


def copy_stopped_run(run: TinyRun, baseline: Baseline) -> None:
    # It keeps hard links, through which damage reaches several checkpoints.
    subprocess.run(["cp", "--archive", baseline.stopped, run.disk], check=True)


def list_faults(setup: Setup, baseline: Baseline, draw: random.Random) -> list[Fault]:
    ranks = setup.ranks
    turn = draw.randrange(len(OUTCOMES))

    def at_each_operation(place: str, pattern: str) -> list[Fault]:
        return [
            FailedOperation(setup, place, kind, Trap(rank, pattern, nth, outcome))
            for rank, operations in enumerate(baseline.unbroken.operations)
            for nth in range(1, 1 + sum(bool(re.search(pattern, line)) for line in operations))
            for number, (kind, outcome) in enumerate(OUTCOMES.items())
            if ranks == 1 or number == (nth + turn) % len(OUTCOMES)
        ]

    faults = [fault for place, pattern in EVERY_OPERATION.items() for fault in at_each_operation(place, pattern)]
    faults += draw.sample(at_each_operation("logs and locks", BOOKKEEPING), BOOKKEEPING_FAULTS)
    for _ in range(SIGNAL_FAULTS):
        faults.append(
            Signal(setup, "any moment", draw.choice(SIGNALS).name, draw.randrange(ranks), draw.uniform(0.01, 0.9))
        )
    newest = max(baseline.stopped.glob("run/checkpoints/step-*"))
    stored = sorted([*newest.rglob("*.*"), *baseline.stopped.glob("cache/*/*.tokens")])
    for number in range(DAMAGE_FAULTS):
        file = stored[number // 2 % len(stored)].relative_to(baseline.stopped)
        faults.append(Damage(setup, "stored files", ("cut", "flipped bit")[number % 2], str(file), draw.random()))
    return faults


def plan_state_faults(count: int) -> list[tuple[Setup, str, str]]:
    """Setups, places and kinds. The tests take the first three, and the first 69 have each combination once."""
    first = [("state write", "I/O error"), ("worker, update", "exception"), ("state read", "kill")]
    others = [(place, kind) for place, (_, outcomes, _, _) in STATE_PLACES.items() for kind in outcomes]
    plan = [(STATE_SETUPS[0], *each) for each in first]
    plan += [(setup, *each) for each in others for setup in STATE_SETUPS if (setup, *each) not in plan]
    # A run opens and reserves only once.
    repeated = [each for each in plan if each[1] not in ("state open", "state reserve")]
    return list(islice(chain(plan, cycle(repeated)), count))


def draw_state_fault(setup: Setup, place: str, kind: str, baseline: Baseline, draw: random.Random) -> Fault:
    pattern, outcomes, _, _ = STATE_PLACES[place]
    rank = draw.randrange(setup.ranks)
    operations = baseline.unbroken.operations[rank]
    if place == "state at resume":
        # Loading takes about as many transfers as a fresh start does.
        operations = operations[: operations.index("window worker")]
    nth = draw.randint(1, sum(bool(re.search(pattern, line)) for line in operations))
    # Python tries another way to open the file, and a transfer of one page cannot be cut short.
    lasts = place == "state open" or kind == "short"
    return StateFault(setup, place, kind, Trap(rank, pattern, nth, outcomes[kind], lasts))


def check_recovery(run: TinyRun, launch: Launch | None, baseline: Baseline) -> None:
    if launch:
        if not any(launch.statuses) and run.results() != baseline.results:
            raise Failure(f"the run reported success with other results:\n{launch.output}")
        # Starting afresh would end with the same bits, so what was saved must be seen to be used.
        saved = max(map(int, re.findall(r"Saved \S+step-(\d+)", launch.output)), default=0)
        least_step = max([saved, *run.checkpoints()])
    else:
        least_step = run.checkpoints()[0]
    again = run.launch()
    if any(again.statuses) or "Traceback" in again.output:
        raise Failure(f"the same command then gave {again.statuses}:\n{again.output}")
    resumed = re.search(r"Resumed from \S+ at step (\d+)", again.output)
    if (int(resumed[1]) if resumed else 0) < least_step:
        raise Failure(f"it did not go on from step {least_step}:\n{again.output}")
    results = run.results()
    if differing := [name for name in baseline.results | results if results.get(name) != baseline.results.get(name)]:
        raise Failure(f"{', '.join(differing)} differ from the unbroken run's:\n{again.output}")


def try_fault(fault: Fault, inputs: Path, baseline: Baseline) -> tuple[bool, str | None]:
    """Whether it struck, and what went wrong."""
    # A trap that the other rank's luck has avoided is set again.
    for _ in range(4):
        with tempfile.TemporaryDirectory(dir=inputs) as scratch:
            run = TinyRun(inputs, Path(scratch), fault.setup)
            try:
                launch = fault.strike(run, baseline)
                if fault.has_struck(launch):
                    if launch:
                        fault.check_end(run, launch)
                    check_recovery(run, launch, baseline)
                    return True, None
            except (Failure, OSError, ValueError) as error:
                return True, f"{fault}: {error}"
    return False, None


def launch_without_fault(run: TinyRun, *options: str) -> Launch:
    launch = run.launch(*options)
    if any(launch.statuses):
        raise Failure(f"a run without a fault has failed:\n{launch.output}")
    return launch


def make_baseline(inputs: Path, setup: Setup, *, with_stopped: bool) -> Baseline:
    run = TinyRun(inputs, inputs / f"unbroken-{setup.name}", setup)
    unbroken = launch_without_fault(run)
    if setup.state_on_disk and not re.search(r"split masters +on", unbroken.output):
        raise Failure(f"the run does not split its masters:\n{unbroken.output}")
    if not with_stopped:
        return Baseline(unbroken, run.results(), None)
    stopped = TinyRun(inputs, inputs / f"stopped-{setup.name}", setup)
    launch_without_fault(stopped, f"--stop_at_step={SAVE_EVERY + 1}", "--checkpoint.keep=2")
    return Baseline(unbroken, run.results(), stopped.disk)


def sample_of_each_place(faults: list[Fault], count: int, draw: random.Random) -> list[Fault]:
    seen: Counter[tuple[Setup, str]] = Counter()
    turns = {}
    for fault in draw.sample(faults, len(faults)):
        seen[fault.setup, fault.place] += 1
        turns[fault] = seen[fault.setup, fault.place]
    return sorted(turns, key=turns.__getitem__)[:count]


def prepare_faults(inputs: Path, arguments: argparse.Namespace) -> tuple[list[Fault], dict[Setup, Baseline]]:
    write_inputs(inputs)
    file_setups = [] if arguments.only == "state" else FILE_SETUPS
    plan = [] if arguments.only == "files" else plan_state_faults(arguments.state_faults)
    setups = list(dict.fromkeys([*file_setups, *(setup for setup, _, _ in plan)]))
    resumed = {*file_setups, *(setup for setup, place, _ in plan if place == "state at resume")}
    first = TinyRun(inputs, inputs / "first", Setup(1))
    first.import_what_a_run_needs()
    first.prepare_for_forking(setups)
    baselines = {setup: make_baseline(inputs, setup, with_stopped=setup in resumed) for setup in setups}

    draw = random.Random(arguments.seed)
    faults = [fault for setup in file_setups for fault in list_faults(setup, baselines[setup], draw)]
    faults = sample_of_each_place(faults, arguments.sample or len(faults), draw)
    # Afresh, so that they are the same with --only.
    draw = random.Random(arguments.seed)
    faults += [draw_state_fault(setup, place, kind, baselines[setup], draw) for setup, place, kind in plan]
    return faults, baselines


def run_campaign(inputs: Path, arguments: argparse.Namespace) -> int:
    faults, baselines = prepare_faults(inputs, arguments)
    print(f"{len(faults)} faults to try.", flush=True)
    struck: Counter[tuple[str, str, int]] = Counter()
    failures = 0
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("fork")) as pool:
        trials = [pool.submit(try_fault, fault, inputs, baselines[fault.setup]) for fault in faults]
        for number, (fault, trial) in enumerate(zip(faults, trials, strict=True), 1):
            has_struck, failure = trial.result()
            struck[fault.place, fault.kind, fault.setup.ranks] += has_struck
            if failure:
                failures += 1
                print(f"FAILED {failure}", flush=True)
            if number % 100 == 0:
                print(f"{number} tried, {failures} failed.", flush=True)
    for place, kind in sorted({key[:2] for key in struck}):
        print(f"{place:<15} {kind:<12} {struck[place, kind, 1]:>4} on one rank {struck[place, kind, 2]:>4} on two")
    print(f"{struck.total()} faults struck, {len(faults) - struck.total()} missed, and {failures} failed.")
    is_whole = not arguments.sample and arguments.only != "state"
    return int(failures > 0 or struck.total() < (TARGET if is_whole else 1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=("files", "state"))
    parser.add_argument("--sample", type=int, help="try only so many of the files' faults, spread over the places")
    parser.add_argument("--state-faults", type=int, default=69, help="how many of the state's faults to try")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=2 * len(os.sched_getaffinity(0)))
    parser.add_argument("--inputs", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inputs:
        return run_campaign(arguments.inputs, arguments)
    with tempfile.TemporaryDirectory() as folder:
        inputs = Path(folder).resolve()
        source, shim = Path(__file__).with_name("fault_shim.c"), inputs / "shim.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-o", shim, source, "-ldl"], check=True)
        # A library can be preloaded only as a process starts.
        command = [sys.executable, __file__, *sys.argv[1:], f"--inputs={inputs}"]
        return subprocess.run(command, env=os.environ | ENVIRONMENT | {"LD_PRELOAD": str(shim)}).returncode


if __name__ == "__main__":
    sys.exit(main())
