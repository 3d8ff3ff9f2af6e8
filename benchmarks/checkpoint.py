"""Save on two ranks and resume on one, beside stock DeepSpeed; and time both placements of the EMA.

    python benchmarks/checkpoint.py [--stage 3]

412M parameters in bf16, optimizer offloaded, 4 tokens a rank and step. It needs about 16 GB of memory and 20 GB of
disk. Both sides read from the page cache. The exit status is 1 if a target is missed.
"""

import argparse
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

from large_llama import Bench, python, report, start_stock_deepspeed, take_step, torchrun, zero_block

SAVES = 3


def stock_rank(action: str, folder: Path, stage: int) -> None:
    deepspeed = start_stock_deepspeed()
    from transformers import AutoModelForCausalLM

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 2e-5}},
        "zero_optimization": zero_block(stage),
        "checkpoint": {"load_universal": action == "load"},
    }
    engine = deepspeed.initialize(model=AutoModelForCausalLM.from_pretrained(folder / "model"), config=config)[0]
    seconds = []
    for _ in range(SAVES if action == "save" else 1):
        if action == "save":
            take_step(engine)
        started = time.perf_counter()
        if action == "save":
            engine.save_checkpoint(folder / "stock", tag=f"step{engine.global_steps}")
        else:
            assert engine.load_checkpoint(folder / "stock", tag="universal")[0]
        seconds.append(time.perf_counter() - started)
    if engine.global_rank == 0:
        (folder / f"{action}.seconds").write_text(str(statistics.median(seconds)))


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


class CheckpointBench(Bench):
    def logged_seconds(self, name: str, verb: str) -> list[float]:
        text = (self.folder / name / "train.log").read_text()
        return [float(seconds) for seconds in re.findall(rf"{verb} .* in ([\d.]+) s", text)]

    def stock(self, action: str, ranks: int) -> float:
        python(*torchrun(ranks), __file__, "--stage", self.stage, "--stock", action, "--scratch", self.folder)
        return float((self.folder / f"{action}.seconds").read_text())

    def convert(self) -> float:
        folders = (
            "--input_folder",
            self.folder / "stock" / f"step{SAVES}",
            "--output_folder",
            self.folder / "stock" / "universal",
        )
        return python("-m", "deepspeed.checkpoint.ds_to_universal", *folders)


def compare(bench: CheckpointBench, parameters: int) -> bool:
    steps = 2 * SAVES + 1
    unsaved = bench.train("unsaved", 2, steps, "--checkpoint.enabled=false")
    saved = bench.train("saved", 2, steps, "--checkpoint.every=2", "--checkpoint.keep=1")
    # A save holds up the two steps after it at most: the first for the streaming, the second if it is still flushing.
    stalls = [line["checkpoint_stall_seconds"] for line in saved]
    stall = statistics.median(sum(stalls[step : step + 2]) for step in range(2, steps, 2))
    whole = statistics.median(bench.logged_seconds("saved", "Saved"))
    disk = size_of(bench.folder / "saved" / "checkpoints") / parameters
    bench.train("saved", 1, steps)
    (resume,) = bench.logged_seconds("saved", "Resumed")
    stock_save, convert, stock_load = bench.stock("save", 2), bench.convert(), bench.stock("load", 1)

    pace = [statistics.median(line["step_seconds"] for line in lines[2::2]) for lines in (saved, unsaved)]
    memory = saved[-1]["peak_host_bytes"] / unsaved[-1]["peak_host_bytes"] - 1
    speedup = (convert + stock_load) / resume
    print(f"The whole save takes {whole:.2f} s. A step takes {pace[0]:.2f} s beside it and {pace[1]:.2f} s without.")
    verdicts = {
        f"Disk: {disk:.2f} bytes a parameter, against {size_of(bench.folder / 'stock' / 'step1') / parameters:.2f} "
        "(target 6.2)": disk <= 6.2,
        f"Blocked: {stall:.3f} s against {stock_save:.2f} s, {stall / stock_save:.3f} of it (target 0.33)": stall
        <= stock_save / 3,
        f"Peak memory with saves: {memory:+.1%} (target +5%)": memory <= 0.05,
        f"Resume: {resume:.2f} s against {convert:.1f} s to convert and {stock_load:.1f} s to load, "
        f"{speedup:.1f} times as fast (target 5)": speedup >= 5,
    }
    return report(verdicts)


def time_ema(bench: CheckpointBench) -> None:
    for placement in ("rank0", "sharded"):
        lines = bench.train(
            placement,
            2,
            4,
            "--checkpoint.enabled=false",
            "--overlap_update=false",
            "--ema.decay=0.99",
            f"--ema.placement={placement}",
        )
        ema, step = (statistics.median(line[name] for line in lines[1:]) for name in ("ema_seconds", "step_seconds"))
        peak = lines[-1]["peak_host_bytes"] / 2**30
        print(f"EMA {placement}: {ema:.2f} s of a {step:.2f} s step; {peak:.2f} GiB on the fullest rank")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=27)
    parser.add_argument("--stage", type=int, choices=[2, 3], default=2)
    parser.add_argument("--scratch", type=Path, help="a folder on the disk to measure; by default the temporary one")
    parser.add_argument("--stock", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.stock:
        stock_rank(arguments.stock, arguments.scratch, arguments.stage)
        return 0
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        bench = CheckpointBench(Path(folder), arguments.stage)
        parameters = bench.prepare(arguments.layers)
        print(f"{parameters / 1e6:.0f}M parameters, ZeRO-{arguments.stage}", flush=True)
        met = compare(bench, parameters)
        time_ema(bench)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
