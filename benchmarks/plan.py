"""`dstrainer plan` beside the measured peak of the fullest rank, in runs that differ in every way.

    python benchmarks/plan.py             every run
    python benchmarks/plan.py --short     those that differ in where the state is kept, in a few minutes
    python benchmarks/plan.py NAME ...    the named ones

The exit status is 1 if a plan is more than 10% off.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import phases
from large_llama import ENVIRONMENT, Bench, python, report, torchrun

# For each run: ranks, tokens a sample, and options.
SHORT_RUNS = {
    "ZeRO-2, offload": (1, 8, ""),
    "ZeRO-2, offload, whole masters": (1, 8, "--split_masters=false"),
    "ZeRO-3, all state on disk": (1, 8, "--deepspeed=zero3_nvme"),
    "ZeRO-3, disk, a budget, EMA": (1, 8, "--deepspeed=zero3_nvme --host_state_budget=600MB --ema.decay=0.99"),
}
RUNS = SHORT_RUNS | {
    "ZeRO-2, offload, 32-bit AdamW": (1, 8, "--optimizer.name=adamw"),
    "ZeRO-3, disk, fp32": (1, 8, "--deepspeed=zero3_nvme --precision=fp32"),
    "ZeRO-3, disk, two ranks": (2, 8, "--deepspeed=zero3_nvme --global_batch_size=2"),
    "ZeRO-2, offload, accumulating, with EMA": (1, 8, "--global_batch_size=2 --ema.decay=0.99"),
    "ZeRO-2, fp32, 32-bit AdamW, no offload": (1, 8, "--deepspeed=zero2 --precision=fp32 --optimizer.name=adamw"),
    "ZeRO-3, offload, not lean": (1, 8, "--deepspeed=zero3_offload --lean_offload=false"),
    "ZeRO-2, offload, fp32": (1, 8, "--precision=fp32"),
    "ZeRO-3, offload, two ranks": (2, 8, "--deepspeed=zero3_offload --global_batch_size=2"),
    "ZeRO-2, offload, two ranks": (2, 8, "--global_batch_size=2"),
    "LoRA, 1,024 tokens, recomputed": (1, 1024, "--task.lora.rank=16"),
    "8,192 tokens, all activations kept": (
        1,
        1024,
        "--global_batch_size=8 --micro_batch_size=8 --gradient_checkpointing=false",
    ),
}


def compare(folder: Path, ranks: int, tokens: int, options: str) -> tuple[dict, int]:
    (folder / "rows.jsonl").write_text((json.dumps({"input_ids": list(range(tokens))}) + "\n") * 16)
    words = [f"--task.model={folder / 'model'}", f"--task.data={folder / 'rows.jsonl'}", "--task.pack=false"]
    words += [f"--output_dir={folder / 'run'}", "--precision=bf16", "--global_batch_size=1", "--max_steps=2"]
    words += options.split()
    command = [sys.executable, "-m", "dstrainer", "plan", *words, f"--ranks={ranks}", "--json"]
    plan = json.loads(subprocess.run(command, env=ENVIRONMENT, capture_output=True, timeout=600, check=True).stdout)
    python(*(torchrun(ranks) if ranks > 1 else ()), "-m", "dstrainer", "train", *words, phases.OPTION)
    peak = max(phases.read_phases(folder / "run")[0].values())
    shutil.rmtree(folder / "run")
    return plan, peak


def main() -> int:
    names = list(SHORT_RUNS) if sys.argv[1:] == ["--short"] else sys.argv[1:] or list(RUNS)
    met = []
    with tempfile.TemporaryDirectory() as folder:
        Bench(Path(folder), 2).prepare(10)
        for name in names:
            plan, peak = compare(Path(folder), *RUNS[name])
            error, activations = (
                plan["host_bytes"] / peak - 1,
                plan["parts"]["host"]["activations"] / plan["host_bytes"],
            )
            planned = f"{plan['host_bytes'] / 2**30:.2f} GiB planned ({activations:.0%} activations)"
            met.append(report({f"{name}: {planned}, {peak / 2**30:.2f} measured, {error:+.1%}": abs(error) <= 0.1}))
            sys.stdout.flush()
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
