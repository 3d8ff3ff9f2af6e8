"""What becomes of a gradient after autograd has made it, and the whole step, beside stock ZeRO-Offload on the CPU.

    python benchmarks/gradients.py

One rank, 229M parameters in bf16, 4 tokens a micro-batch. Handling is the time in DeepSpeed's gradient hooks and at the
end of each backward pass, plus that of the step outside the optimizer's own update. Each figure is a median. The exit
status is 1 unless dstrainer's handling takes at most half of its own without lean offload, and its step is the fastest.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from large_llama import Bench, python, report, start_stock_deepspeed, torchrun, zero_block

LAYERS, WIDTH, STEPS = 11, 1088, 6
OURS, NOT_LEAN, STOCK = "dstrainer", "dstrainer, not lean", "stock"


class Stopwatch:
    """Times the methods of a DeepSpeed engine, and writes each step's seconds to a file."""

    def __init__(self, engine: Any, optimizer: Any, update: str, file: Path) -> None:
        self._file = file
        self._steps: list[dict[str, float]] = []
        self._seconds: Counter[str] = Counter()
        self._started = time.perf_counter()
        wrapper = engine.optimizer
        is_zero3 = engine.zero_optimization_stage() == 3
        self._time(wrapper, "reduce_ready_partitions_and_remove_grads" if is_zero3 else "process_gradients", "hooks")
        self._time(wrapper, "overlapping_partition_gradients_reduce_epilogue", "hooks")
        self._time(wrapper, "step", "step")
        self._time(optimizer, update, "update")

    def _time(self, owner: Any, method: str, name: str) -> None:
        call = getattr(owner, method)

        def timed(*arguments: Any, **keywords: Any) -> Any:
            started = time.perf_counter()
            result = call(*arguments, **keywords)
            self._seconds[name] += time.perf_counter() - started
            return result

        setattr(owner, method, timed)

    def end_step(self) -> None:
        seconds = self._seconds
        handling = seconds["hooks"] + seconds["step"] - seconds["update"]
        whole = time.perf_counter() - self._started
        self._steps.append({"handling": handling, "update": seconds["update"], "whole step": whole})
        self._file.write_text(json.dumps(self._steps))
        seconds.clear()
        self._started = time.perf_counter()


def our_rank(folder: Path, micro_batches: int, *, lean: bool) -> None:
    from dstrainer import Callback, TrainConfig, Trainer
    from dstrainer.config import CheckpointConfig
    from dstrainer.tasks import CausalLM
    from dstrainer.update.window_update import WindowUpdate

    class Timed(Callback):
        def on_start(self, trainer: Trainer) -> None:
            run = trainer._run
            self.stopwatch = Stopwatch(run.engine._deepspeed, WindowUpdate, "run", folder / "seconds.json")

        def on_step_end(self, *arguments: Any) -> None:
            self.stopwatch.end_step()

    config = TrainConfig(
        output_dir=str(folder / "run"),
        deepspeed=str(folder / "ds.json"),
        max_steps=STEPS,
        global_batch_size=micro_batches,
        precision="bf16",
        gradient_checkpointing=False,
        lean_offload=lean,
        overlap_update=False,
        checkpoint=CheckpointConfig(enabled=False),
    )
    Trainer(CausalLM(str(folder / "model"), str(folder / "data.jsonl"), pack=False), config, [Timed()]).fit()
    shutil.rmtree(folder / "run")


def stock_rank(folder: Path, stage: int, micro_batches: int) -> None:
    deepspeed = start_stock_deepspeed()
    import torch
    from transformers import AutoModelForCausalLM

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": micro_batches,
        "bf16": {"enabled": True},
        "zero_optimization": zero_block(stage),
        "optimizer": {"type": "AdamW", "params": {"lr": 2e-5}},
    }
    engine = deepspeed.initialize(model=AutoModelForCausalLM.from_pretrained(folder / "model"), config=config)[0]
    stopwatch = Stopwatch(engine, engine.optimizer, "_optimizer_step", folder / "seconds.json")
    if stage == 3:
        # Its other way to the update, which also writes the weights.
        stopwatch._time(engine.optimizer, "_cpu_adam_step_and_copy_back", "update")
    tokens = torch.arange(4)[None]
    for _ in range(STEPS):
        for _ in range(micro_batches):
            engine.backward(engine(tokens, labels=tokens).loss)
            engine.step()
        stopwatch.end_step()


def measure(bench: Bench, side: str, micro_batches: int) -> dict[str, float]:
    python(*torchrun(1), __file__, "--rank", side, bench.folder, bench.stage, micro_batches)
    # The first step touches every buffer for the first time.
    steps = json.loads((bench.folder / "seconds.json").read_text())[1:]
    return {name: statistics.median(step[name] for step in steps) for name in steps[0]}


def compare(bench: Bench, micro_batches: int) -> dict[str, bool]:
    title = f"ZeRO-{bench.stage}, {micro_batches} micro-batch(es)"
    sides = {side: measure(bench, side, micro_batches) for side in (OURS, NOT_LEAN, STOCK)}
    for side, seconds in sides.items():
        print(f"{title}  {side:<20}", *(f"{name} {value:.2f} s " for name, value in seconds.items()), flush=True)
    share = sides[OURS]["handling"] / sides[NOT_LEAN]["handling"]
    speed = sides[STOCK]["whole step"] / sides[OURS]["whole step"]
    return {
        f"{title}: handling takes {share:.2f} of its time without lean offload (target 0.5)": share <= 0.5,
        f"{title}: the whole step is {speed:.2f} times as fast as stock (target 1)": speed >= 1,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stages", type=int, nargs="+", choices=[2, 3], default=[2, 3])
    parser.add_argument("--micro_batches", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rank", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank:
        side, folder, stage, micro_batches = arguments.rank
        if side == STOCK:
            stock_rank(Path(folder), int(stage), int(micro_batches))
        else:
            our_rank(Path(folder), int(micro_batches), lean=side == OURS)
        return 0
    verdicts = {}
    for stage in arguments.stages:
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(Path(folder), stage)
            print(f"{bench.prepare(LAYERS, WIDTH):,} parameters")
            for micro_batches in arguments.micro_batches:
                verdicts |= compare(bench, micro_batches)
    return 0 if report(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
