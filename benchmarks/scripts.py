"""Users' own scripts with `dstrainer.integrations`, beside the same scripts without it.

    python benchmarks/scripts.py memory [STAGE ...]
    python benchmarks/scripts.py parity [1-cpu] [2-cpu] [1-sim] [2-sim]

`memory` gives the growth of peak resident memory from 104M to 412M parameters, through transformers' Trainer in bf16
with two micro-batches a step. `parity` compares every script's losses and resume, as the tests do for some.
The exit status is 1 on a miss.
"""

import json
import sys
import tempfile
from pathlib import Path

import cheap_passes
from large_llama import Bench, peak_resident_bytes, python, report, start_stock_deepspeed, torchrun, zero_block

TARGET_BYTES = 10.5
LAYERS = (3, 27)
LAYOUTS = ("1-cpu", "2-cpu", "1-sim", "2-sim")


def trainer_script(folder: Path, stage: int, is_lean: bool) -> None:
    """Writes its peak memory after three steps, and after the saves that follow."""
    import torch
    import transformers

    start_stock_deepspeed()
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    config = {
        "zero_optimization": zero_block(stage) | {"stage3_gather_16bit_weights_on_model_save": True},
        "bf16": {"enabled": True},
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
    }
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 3}
    arguments = transformers.TrainingArguments(folder / "run", deepspeed=config, bf16=True, save_strategy="no", **sizes)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype="bfloat16")
    cheap_passes.make_cheap(model)
    rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 8
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    if is_lean:
        from dstrainer.integrations import use_lean_offload

        use_lean_offload(trainer)
    trainer.train()
    peaks = {"training": peak_resident_bytes()}
    trainer.deepspeed.save_checkpoint(folder / "run")
    peaks["save_checkpoint"] = peak_resident_bytes()
    trainer.save_model()
    peaks["save_model"] = peak_resident_bytes()
    (folder / "peaks.json").write_text(json.dumps(peaks))


def memory(stage: int) -> bool:
    sizes = []
    peaks: dict[str, list[dict[str, int]]] = {"lean": [], "stock": []}
    for layers in LAYERS:
        with tempfile.TemporaryDirectory() as folder:
            sizes.append(Bench(Path(folder), stage).prepare(layers))
            for side, of_side in peaks.items():
                # The allocator setting that dstrainer applies to itself.
                allocator = {"MALLOC_MMAP_THRESHOLD_": "1048576"} if side == "stock" else {}
                python(*torchrun(1), __file__, "script", folder, stage, side, **allocator)
                of_side.append(json.loads(Path(folder, "peaks.json").read_text()))
    growth = {}
    for side, (small, large) in peaks.items():
        growth[side] = {phase: (large[phase] - small[phase]) / (sizes[1] - sizes[0]) for phase in small}
    figures = ", ".join(f"{phase} {own:.2f} ({growth['stock'][phase]:.2f})" for phase, own in growth["lean"].items())
    claim = f"ZeRO-{stage}, bytes per parameter with the line (and without): {figures}; target {TARGET_BYTES}"
    return report({claim: growth["lean"]["training"] <= TARGET_BYTES})


def parity(layout: str) -> bool:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
    import script_parity as checks

    ranks, device = layout.split("-")
    variants = []
    for stage in (2, 3):
        for script in ("plain", "configured", "accelerate", "trainer", "sft", "dpo"):
            variants.append(checks.Variant(script, stage))
        variants += [checks.Variant(script, stage, lora=True) for script in ("sft", "dpo")]
    verdicts = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        checks.launch_beside_stock(folder, int(ranks), variants, device)
        for variant in variants:
            gaps = [checks.loss_gap(folder, variant, run) for run in ("32-bit", "8-bit")]
            claim = f"{layout} {variant}: losses within {gaps[0]:.1e} with 32-bit state, {gaps[1]:.1e} with 8-bit"
            try:
                checks.check_32_bit_state(folder, variant)
                checks.check_32_bit_state(folder, variant, "stock-resumed")
                checks.check_8_bit_state(folder, variant)
                checks.check_resume(folder, variant)
                verdicts[claim] = True
            except AssertionError as error:
                verdicts[f"{claim}: {error!r}"] = False
    return report(verdicts)


def main(part: str = "memory", *choices: str) -> int:
    if part == "script":
        trainer_script(Path(choices[0]), int(choices[1]), choices[2] == "lean")
        return 0
    if part == "memory":
        results = [memory(int(stage)) for stage in choices or (2, 3)]
    else:
        results = [parity(layout) for layout in choices or LAYOUTS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
