"""The update's time: hidden behind a forward pass, streamed from a disk, and blocking.

    python benchmarks/offload.py [hidden] [disk] [blocking --baseline CHECKOUT]

412M parameters in bf16 on one CPU rank, under the presets, with 4 tokens a step and stand-ins for the matrix
products. The state goes to the folder for temporary files.
CHECKOUT is another version of dstrainer, with its kernel built. The exit status is 1 on a miss.
"""

import argparse
import json
import mmap
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import alternating
import cheap_passes
import large_llama
from large_llama import Bench, report

LAYERS = 27
STEPS = 7
ROUNDS = 3
# The first updates learn the order of the weights, and write the file's blocks for the first time.
WARM_UP_STEPS = 3
MIN_HIDDEN = 0.8
MAX_DISK_RATIO = 1.3
# The low halves of the masters, and both moments' codes.
DISK_BYTES_PER_PARAMETER = 4
BLOCKING = "--overlap_update=false"


def train(bench: Bench, steps: int, *options: str) -> list[dict[str, float]]:
    shutil.rmtree(bench.folder / "run", ignore_errors=True)
    preset = f"--deepspeed=zero{bench.stage}_offload"
    common = (preset, "--global_batch_size=1", "--checkpoint.enabled=false", cheap_passes.OPTION)
    return bench.train("run", 1, WARM_UP_STEPS + steps, *common, *options)[WARM_UP_STEPS:]


def median_seconds(lines: list[dict[str, float]]) -> dict[str, float]:
    names = [name for name in lines[0] if name.endswith("_seconds")]
    return {name.removesuffix("_seconds"): statistics.median(line[name] for line in lines) for name in names}


def medians(bench: Bench, *options: str) -> dict[str, float]:
    return median_seconds(train(bench, STEPS, *options))


def hidden(bench: Bench, title: str, idle_seconds: float, *options: str) -> dict[str, bool]:
    options += (f"--callbacks.idle_seconds={idle_seconds}", alternating.OPTION)
    steps = ROUNDS * len(alternating.MODES) * alternating.STEPS_IN_TURN
    train(bench, steps, *options, f"--callbacks.warm_up_steps={WARM_UP_STEPS}")
    by_mode = defaultdict(list)
    for line in (bench.folder / "run" / alternating.FILE).read_text().splitlines():
        mode, metrics = json.loads(line)
        by_mode[tuple(mode)].append(metrics)
    times = {mode: median_seconds(lines) for mode, lines in by_mode.items()}

    def share(*, is_serial: bool) -> float:
        # The backward pass does the same in both modes, and scatters by more than the difference.
        saved = times[False, is_serial]["outside_backward"] - times[True, is_serial]["outside_backward"]
        return saved / times[False, is_serial]["optimizer"]

    blocking = times[False, True]
    overlapped = times[True, True]
    claim = (
        f"{title}: a step takes {overlapped['step']:.2f} s for {blocking['step']:.2f} s. It waits "
        f"{overlapped['optimizer_wait']:.3f} s for an update of {blocking['optimizer']:.3f} s, and "
        f"{share(is_serial=True):.0%} of that is gone from the step (target {MIN_HIDDEN:.0%}); "
        f"{share(is_serial=False):.0%} if the forward pass's own operators use all cores"
    )
    return {claim: share(is_serial=True) >= MIN_HIDDEN and blocking["optimizer"] < idle_seconds}


def bare_seconds(folder: Path, size: int) -> float:
    """To read and write `size` bytes with direct I/O, in turn or from two threads, whichever is faster."""
    block = 16 << 20
    buffers = [mmap.mmap(-1, block, flags=mmap.MAP_PRIVATE) for _ in range(2)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(os.urandom(block))
    descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_DIRECT)
    os.posix_fallocate(descriptor, 0, size)

    def one_pass(call: Callable[..., int], buffer: mmap.mmap) -> None:
        for position in range(0, size - block + 1, block):
            call(descriptor, [buffer], position)

    def timed(threads: int) -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(one_pass, (os.preadv, os.pwritev), buffers))
        return (time.perf_counter() - started) * size / (size - size % block)

    one_pass(os.pwritev, buffers[1])
    seconds = min(statistics.median(timed(threads) for _ in range(3)) for threads in (1, 2))
    os.close(descriptor)
    return seconds


def on_disk(bench: Bench, parameters: int) -> dict[str, bool]:
    size = DISK_BYTES_PER_PARAMETER * parameters
    # Before and after, since a shared drive's speed drifts.
    before = bare_seconds(bench.folder, size)
    times = medians(bench, f"--offload_dir={bench.folder}")
    bare = (before + bare_seconds(bench.folder, size)) / 2
    claim = (
        f"State on disk: a step takes {times['step']:.2f} s and its update {times['optimizer']:.2f} s, and the bare "
        f"reads and writes {bare:.2f} s: {times['step'] / bare:.2f} times (target {MAX_DISK_RATIO})"
    )
    return {claim: times["step"] <= MAX_DISK_RATIO * bare}


def blocking_beside(bench: Bench, baseline: Path) -> dict[str, bool]:
    ours = medians(bench, BLOCKING)
    own_path = large_llama.ENVIRONMENT["PYTHONPATH"]
    # Without the second, `python -m` would find the package in the current folder.
    large_llama.ENVIRONMENT |= {"PYTHONPATH": f"{baseline}{os.pathsep}{Path(__file__).parent}", "PYTHONSAFEPATH": "1"}
    theirs = medians(bench)
    large_llama.ENVIRONMENT["PYTHONPATH"] = own_path
    claim = (
        f"ZeRO-{bench.stage}, blocking: the update takes {ours['optimizer']:.3f} s of a step's {ours['step']:.3f} s, "
        f"and in the baseline {theirs['optimizer']:.3f} s of {theirs['step']:.3f} s"
    )
    return {claim: ours["optimizer"] <= theirs["optimizer"]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["hidden", "disk"])
    parser.add_argument("--baseline", type=Path)
    arguments = parser.parse_args()
    if "blocking" in arguments.parts and not arguments.baseline:
        parser.error("blocking needs --baseline")
    are_met = []
    with tempfile.TemporaryDirectory() as folder:
        parameters = Bench(Path(folder), 2).prepare(LAYERS)
        for stage in (2, 3):
            bench = Bench(Path(folder), stage)
            if "blocking" in arguments.parts:
                are_met.append(report(blocking_beside(bench, arguments.baseline)))
            if "hidden" in arguments.parts:
                are_met.append(report(hidden(bench, f"ZeRO-{stage}", 0.6)))
        if "disk" in arguments.parts:
            are_met.append(report(on_disk(bench, parameters)))
        if "hidden" in arguments.parts:
            are_met.append(report(hidden(bench, "ZeRO-3 on disk", 1.5, f"--offload_dir={folder}")))
    return 0 if all(are_met) else 1


if __name__ == "__main__":
    sys.exit(main())
