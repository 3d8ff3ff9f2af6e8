"""Reshard a model of 14B parameters on index arithmetic alone, from 1,024 ranks to 768 and at a quarter of both.

    python benchmarks/reshard.py

Nothing may grow with the square of the world size, which would be 16 times. The exit status is 1 on a miss.
"""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import torch

from dstrainer.checkpoint.formats.native.index import Index, decode_index, encode_index, overlaps, shard_name, to_runs
from dstrainer.checkpoint.formats.native.shard_file import FileRecord, checked_span
from dstrainer.checkpoint.load.match_names import windows
from dstrainer.checkpoint.run_state import RunState
from dstrainer.tensors.info import TensorInfo
from large_llama import report

WIDTH, HIDDEN, LAYERS, VOCABULARY = 5120, 13_824, 40, 152_064
_LAYER = [WIDTH * WIDTH] * 4 + [WIDTH * HIDDEN] * 3 + [WIDTH] * 2
SIZES = {f"model/{number}.weight": size for number, size in enumerate([WIDTH * VOCABULARY] * 2 + _LAYER * LAYERS)}
# The bytes an element of each stored tensor: the master, and the two moments' codes.
WIDTHS = {"master": [4], "optimizer": [1, 1]}


def ranges(stage: int, rank: int, ranks: int) -> Iterator[tuple[str, int, int]]:
    flat = math.ceil(sum(SIZES.values()) / ranks)
    for (key, size), place in zip(SIZES.items(), accumulate(SIZES.values(), initial=0), strict=False):
        length, before = (math.ceil(size / ranks), 0) if stage == 3 else (flat, place)
        start, stop = max(0, rank * length - before), min(size, (rank + 1) * length - before)
        if start < stop:
            yield key, start, stop


def measure(stage: int, saved_on: int, resumed_on: int) -> dict[str, float]:
    pieces, lengths = defaultdict(list), {}
    for rank in range(saved_on):
        for key, start, stop in ranges(stage, rank, saved_on):
            pieces[key].append((start, stop - start, rank))
            lengths[key, rank] = stop - start
    runs = {key: to_runs(key, pieces[key], size) for key, size in SIZES.items()}
    tensors = {key: TensorInfo((size,), torch.float32, "trained", encoding="host8") for key, size in SIZES.items()}
    files = {shard_name(section, rank): FileRecord(10**8, "0" * 16) for section in WIDTHS for rank in range(saved_on)}
    text = encode_index(Index(1, saved_on, stage, tensors, dict.fromkeys(WIDTHS, runs), files, RunState()))
    seconds, most_read = [], 0
    for rank in range(0, resumed_on, resumed_on // 32):
        started, read = time.perf_counter(), len(text)
        sections = decode_index(text, Path("index.json")).sections
        for key, start, stop in ranges(stage, rank, resumed_on):
            for section, window in ((section, window) for section in WIDTHS for window in windows(start, stop)):
                for holder, offset, first, end in overlaps(sections[section][key], *window):
                    for width in WIDTHS[section]:
                        span = checked_span(
                            width * lengths[key, holder], width * (first - offset), width * (end - offset)
                        )
                        read += span[1] - span[0]
        seconds.append(time.perf_counter() - started)
        most_read = max(most_read, read)
    share = 6 * sum(SIZES.values()) / resumed_on
    planning = 1000 * sorted(seconds)[len(seconds) // 2]
    return {
        "index kB": len(text) / 1e3,
        "planning ms": planning,
        "read MB": most_read / 1e6,
        "of its share": most_read / share,
    }


def main() -> int:
    verdicts = {}
    for stage in (2, 3):
        small, large = measure(stage, 256, 192), measure(stage, 1024, 768)
        for name, value in large.items():
            verdicts[f"ZeRO-{stage} {name}: {small[name]:.2f} to {value:.2f} (target 5 times)"] = (
                value <= 5 * small[name]
            )
    return 0 if report(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
