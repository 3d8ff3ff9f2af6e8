"""Do Cosmos-Predict2 and Qwen-Image train, export and sample under each conditioning, and what do their recipes need?

    python benchmarks/families.py [layouts] [learning] [device] [plan]

All but `plan` run tiny random models on the demo's clips; `plan` reads the published sizes. The tests compare the
losses with diffusers' pipelines. The exit status is 1 on a miss.
"""

import contextlib
import io
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tiny_runs  # noqa: F401 (sets the environment)
from large_llama import report

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from cases import RunLog, train_all, train_here
from dstrainer.cli import main as dstrainer
from dstrainer.demo.write_folder import write_demo
from family_cases import (
    CASES,
    LORA,
    ONE_OF_EACH_FAMILY,
    job,
    load_lora,
    load_pipeline,
    sampled,
    write_models_and_data,
)
from planning import plan_of
from videos import changed_copy, frames_in

Verdicts = Iterator[tuple[str, bool]]

RECIPES = Path(__file__).parents[1] / "launch" / "recipes"
SIZES = (24, 4)
STEPS = 40
GIB = 2**30
_VAE = {"base_dim": 96, "num_res_blocks": 2}
_QWEN_TEXT = {
    "model_type": "qwen2_5_vl_text",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
# Each recipe's tiny model, the published sizes, and the billions of parameters that those make.
PUBLISHED: dict[str, tuple[str, dict[str, Any], float]] = {
    "cosmos": (
        "video2world",
        {
            "transformer/config.json": {
                "num_layers": 28,
                "num_attention_heads": 16,
                "attention_head_dim": 128,
                "mlp_ratio": 4,
                "text_embed_dim": 1024,
                "adaln_lora_dim": 256,
                "max_size": [128, 240, 240],
            },
            "text_encoder/config.json": {
                "vocab_size": 32128,
                "d_model": 1024,
                "d_ff": 65536,
                "d_kv": 128,
                "num_heads": 128,
                "num_layers": 24,
            },
            "vae/config.json": _VAE,
        },
        2,
    ),
    "qwen_image": (
        "qwen",
        {
            "transformer/config.json": {
                "num_layers": 60,
                "num_attention_heads": 24,
                "attention_head_dim": 128,
                "joint_attention_dim": 3584,
                "axes_dims_rope": [16, 56, 56],
            },
            "text_encoder/config.json": {"text_config": _QWEN_TEXT},
            "vae/config.json": _VAE,
        },
        20,
    ),
}


def train(options: dict[str, Any], folder: Path) -> RunLog:
    with contextlib.redirect_stdout(io.StringIO()):
        train_here(options | {"output_dir": folder})
    return RunLog(folder)


def cached_job(models: Path, case: str, **changes: Any) -> dict[str, Any]:
    return job(models, case, cache=str(models / "cache"), **changes)


def gap(one: RunLog, other: RunLog, *columns: str) -> float:
    """The largest difference between two runs' logged values."""
    return max(abs(a - b) for name in columns for a, b in zip(one.column(name), other.column(name), strict=True))


def layouts(models: Path, runs: Path) -> Verdicts:
    """Two ZeRO-3 ranks with gradient checkpointing and a cache, beside one rank with neither."""
    variants: dict[str, tuple[str, dict[str, Any]]] = {case: (case, {}) for case in CASES}
    variants |= {f"{case}, LoRA": (case, {"lora": LORA}) for case in ONE_OF_EACH_FAMILY}
    sharded = []
    for name, (case, changes) in variants.items():
        sharded.append(cached_job(models, case, **changes) | {"deepspeed": "zero3", "output_dir": runs / name})
    train_all(2, sharded, runs)
    for name, (case, changes) in variants.items():
        one = train(job(models, case, **changes) | {"gradient_checkpointing": False}, runs / f"{name}, alone")
        difference = gap(one, RunLog(runs / name), "loss", "val_loss", "grad_norm")
        yield f"{name}: two ZeRO-3 ranks differ from one by {difference:.0e} (target: 1e-5)", difference <= 1e-5


def learning(models: Path, runs: Path) -> Verdicts:
    for case in CASES:
        for kind, changes, share in (("full", {}, 0.7), ("LoRA", {"lora": LORA}, 0.97)):
            options = cached_job(models, case, **changes) | {"max_steps": STEPS, "micro_batch_size": 4}
            run = train(options | {"gradient_checkpointing": False}, runs / case / kind)
            before, after = run.column("val_loss")
            claim = f"{case}, {kind}: held-out loss {before:.2f} to {after:.2f} (target: {share} of it)"
            yield claim, after <= share * before
        still = train(cached_job(models, case) | {"optimizer.lr": 0, "max_steps": 1}, runs / case / "still")
        before, after = still.column("val_loss")
        yield f"{case}: at a rate of 0 it stays", after == before
        yield f"{case}: with a full cache no encoder is loaded", "Loading --task.model" not in still.text
        yield from exports(models, runs / case, case)


def exports(models: Path, runs: Path, case: str) -> Verdicts:
    frames = CASES[case][2]
    pipeline = load_pipeline(models, case)
    base = sampled(pipeline, case)
    trained = load_pipeline(models, case, runs / "full" / "final")
    pictures = sampled(trained, case, "pt")
    is_whole = pictures.numel() == frames * 3 * 32 * 32 and pictures.isfinite().all()
    is_new = (sampled(trained, case) - base).abs().max() > 0.01
    yield f"{case}: diffusers samples the export, and not as the base model", bool(is_whole and is_new)

    dstrainer(["export", str(runs / "LoRA"), str(runs / "merged"), "--lora=merged"])
    merged = sampled(load_pipeline(models, case, runs / "merged"), case)
    load_lora(pipeline, case, runs / "LoRA" / "final")
    share = ((sampled(pipeline, case) - merged).norm() / (base - merged).norm()).item()
    yield f"{case}: in diffusers the LoRA is off the merged model by {share:.0e} of its effect", share <= 1e-3

    inputs = {"image2world": f"--image={models}/val-0.png", "video2world": f"--video={models}/demo/clips/val-0.mp4"}
    for kind in ("full", "LoRA"):
        video = runs / f"{kind}.mp4"
        words = ["sample", str(runs / kind / "final"), str(video), "--task.samples.steps=2"]
        status = dstrainer([*words, inputs.get(case, "--prompt=a red disc")])
        yield f"{case}, {kind}: dstrainer sample makes {frames} frames", not status and len(frames_in(video)) == frames


def device(models: Path, runs: Path) -> Verdicts:
    """bf16 with gradient checkpointing, offloaded encoders and samples. A hazard fails the launch."""
    variants: dict[str, tuple[str, str, dict[str, Any]]] = {}
    for case in CASES:
        variants[f"{case}, ZeRO-3"] = (case, "zero3_offload", {})
    for case, quantize in zip(ONE_OF_EACH_FAMILY, ("nf4", "fp8"), strict=True):
        variants[f"{case}, ZeRO-2"] = (case, "zero2_offload", {})
        small = {"lora": LORA, "quantize": quantize, "vae_tile": 24, "vae_precision": "bf16"}
        variants[f"{case}, LoRA on {quantize}, tiled VAE"] = (case, "zero2_offload", small)
    on_device = []
    for name, (case, preset, changes) in variants.items():
        options = job(models, case, offload_encoders=True, samples={"count": 1, "steps": 1}, **changes)
        options |= {"precision": "bf16", "deepspeed": preset, "max_steps": 2, "validation.at_start": False}
        on_device.append(options | {"output_dir": runs / name})
    train_all(1, on_device, runs, device="sim")
    for name, (case, _, changes) in variants.items():
        options = job(models, case, **changes) | {"max_steps": 2, "validation.at_start": False}
        on_host = train(options, runs / f"{name}, fp32")
        difference = gap(on_host, RunLog(runs / name), "loss", "val_loss")
        yield f"{name}: bf16 on the simulated device is {difference:.3f} off fp32 (target: 0.02)", difference <= 0.02


def plan(models: Path, runs: Path) -> Verdicts:
    for recipe, (tiny, sizes, billions) in PUBLISHED.items():
        model = changed_copy(models / tiny, runs / recipe, sizes)
        machine = {"device_memory": "24GB", "host_memory": "64GB"}
        planned = plan_of({"config": RECIPES / f"{recipe}.yaml", "task.model": model, "task.data": "none"} | machine)
        counts = planned["networks"]["transformer"]
        found = (counts["trained"] + counts["frozen"]) / 1e9
        is_counted = planned["activations_counted"] and abs(found / billions - 1) < 0.05
        yield f"{recipe}.yaml: {found:.2f}B parameters, and as it is {_memory(planned)}", is_counted
        choice = planned["choice"]
        how = f"{_memory(choice)}, with {choice['changes']}" if choice else "nothing fits"
        print(f"{recipe}.yaml on a 24 GB card with 64 GB of RAM: {how}", flush=True)


def _memory(planned: dict[str, Any]) -> str:
    return f"{planned['device_bytes'] / GIB:.1f} GiB on the device and {planned['host_bytes'] / GIB:.1f} on the host"


def main() -> int:
    parts = {part.__name__: part for part in (layouts, learning, device, plan)}
    verdicts: dict[str, bool] = {}
    with tempfile.TemporaryDirectory() as scratch:
        models = Path(scratch)
        write_demo(models / "demo", SIZES, vae_steps=0)
        write_models_and_data(models, models / "demo", SIZES)
        for name in sys.argv[1:] or parts:
            verdicts.update(parts[name](models, models / name))
    return 0 if report(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
