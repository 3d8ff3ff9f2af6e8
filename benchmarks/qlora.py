"""The memory that --task.quantize saves, and `dstrainer plan` beside the measured peak of a step.

    python benchmarks/qlora.py

One CPU rank in bf16 trains a LoRA of rank 16 on 645M parameters, with 4 tokens a step. The peak of loading is shown
apart: it includes the mapped files of the model, whose pages the kernel can drop. The exit status is 1 if a plan is
more than 10% off.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import phases
from large_llama import ENVIRONMENT, Bench, python, report

RUNS = {"bf16": [], "int8": ["--task.quantize=int8"], "nf4": ["--task.quantize=nf4"]}
GIB = 2**30


def measure(folder: Path, options: list[str]) -> tuple[dict, dict[str, int]]:
    """The plan, and the peak resident bytes of each phase."""
    words = [f"--task.model={folder / 'model'}", f"--task.data={folder / 'data.jsonl'}", "--task.pack=false"]
    words += [f"--output_dir={folder / 'run'}", "--precision=bf16", "--global_batch_size=1", "--max_steps=2"]
    words += ["--task.lora.rank=16", *options]
    command = [sys.executable, "-m", "dstrainer", "plan", *words, "--json"]
    plan = json.loads(subprocess.run(command, env=ENVIRONMENT, capture_output=True, timeout=600, check=True).stdout)
    python("-m", "dstrainer", "train", *words, phases.OPTION)
    peaks, _ = phases.read_phases(folder / "run")
    shutil.rmtree(folder / "run")
    return plan, peaks


def main() -> int:
    verdicts = {}
    with tempfile.TemporaryDirectory() as folder:
        Bench(Path(folder), 2).prepare(layers=10, width=2048)
        for name in sys.argv[1:] or RUNS:
            plan, peaks = measure(Path(folder), RUNS[name])
            loading = peaks.pop("start")
            peak = max(peaks.values())
            error = plan["host_bytes"] / peak - 1
            planned = (
                f"{plan['host_bytes'] / GIB:.2f} GiB planned ({plan['parts']['host']['weights'] / GIB:.2f} of weights)"
            )
            measured = f"{peak / GIB:.2f} measured, {error:+.1%}; {loading / GIB:.2f} while loading"
            verdicts[f"{name}: {planned}, {measured}"] = abs(error) <= 0.1
    return 0 if report(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
