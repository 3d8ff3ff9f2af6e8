"""The largest models that fit 24 GiB: two steps and a save, and then a resume and a step.

    python benchmarks/largest.py [memory] [disk]

`memory` trains 2.6B parameters with all state in memory, and `disk` 4.0B with the state on disk. The latter needs
50 GB of temporary disk space. The exit status is 1 on a miss.
"""

import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import phases
from large_llama import Bench, report

LIMIT_GIB = 22
WIDTH = 2048
# The layers, the ZeRO stage, and whether the state is on disk.
RUNS = {"memory": (49, 2, False), "disk": (76, 3, True)}


def train(layers: int, stage: int, is_on_disk: bool) -> bool:
    are_met = []
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), stage)
        # In a process of its own, which gives its memory back.
        with ProcessPoolExecutor(1) as pool:
            size = pool.submit(bench.prepare, layers, WIDTH).result()
        options = ["--global_batch_size=1", phases.OPTION, *([f"--offload_dir={folder}"] if is_on_disk else [])]
        for title, step in (("Two steps and a save", 2), ("The resume and a step", 3)):
            # A second checkpoint would stand beside the first until it is committed.
            saves = f"--checkpoint.enabled={str(step == 2).lower()}"
            lines = bench.train("run", 1, step, *options, saves)
            peak = max(phases.read_phases(bench.folder / "run")[0].values()) / 2**30
            losses = ", ".join(f"{line['loss']:.2f}" for line in lines)
            claim = f"{title}: {size / 1e9:.2f}B parameters in {peak:.2f} GiB (target {LIMIT_GIB}), losses {losses}"
            has_resumed = step == 2 or "Resumed from" in (bench.folder / "run" / "train.log").read_text()
            are_met.append(report({claim: peak <= LIMIT_GIB and lines[-1]["step"] == step and has_resumed}))
    return all(are_met)


if __name__ == "__main__":
    results = [train(*RUNS[name]) for name in sys.argv[1:] or RUNS]
    sys.exit(0 if all(results) else 1)
