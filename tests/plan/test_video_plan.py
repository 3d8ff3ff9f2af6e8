"""What `dstrainer plan` says of the video tasks. benchmarks/video_plan.py has the published sizes."""

import json
import shlex

import pytest

from cases import RunLog, train_all, train_here
from planning import plan_of
from videos import as_run, changed_copy, wan_options


def job(demo, task="VideoFlow", **changes):
    options = wan_options(demo, val_data=None, num_frames=5) | changes
    return as_run(task, options, max_steps=1, global_batch_size=1, micro_batch_size=1, precision="bf16")


def test_it_foretells_a_peak_that_lies_in_the_vae(demo, tmp_path):
    jobs = {
        "encoding": job(demo, text_length=8, height=160, width=160),
        "passes": job(demo, "LatentUpsampler", channels=32, pixel_weight=1, height=96, width=96),
    }
    small = {"zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}}
    (config := tmp_path / "small.json").write_text(json.dumps(small))
    jobs = {phase: each | {"deepspeed": config, "output_dir": tmp_path / phase} for phase, each in jobs.items()}
    train_all(1, jobs.values(), tmp_path, device="sim")
    for phase, options in jobs.items():
        plan = plan_of(options | {"accelerator": "cuda"})
        measured = max(RunLog(tmp_path / phase).column("peak_device_bytes"))
        assert plan["peak_phases"]["device"] == phase
        assert plan["device_bytes"] == pytest.approx(measured, rel=0.1), phase


def tensor_bytes(file):
    with file.open("rb") as stream:
        return file.stat().st_size - 8 - int.from_bytes(stream.read(8), "little")


@pytest.mark.parametrize("changes", [{"precision": "fp32"}, {}, {"task.quantize": "nf4"}], ids=str)
def test_it_foretells_a_loras_disk(demo, tmp_path, changes):
    options = job(demo, text_length=8, lora={"rank": 1}) | changes | {"output_dir": tmp_path}
    train_here(options)
    stored = sum(map(tensor_bytes, tmp_path.rglob("*.safetensors")))
    assert plan_of(options)["disk_bytes"] == pytest.approx(stored, rel=0.05)


@pytest.mark.parametrize(
    ("clips", "memory", "expected"),
    [
        ({}, "12GiB", {}),
        ({}, "6GiB", {"task.cache": "latent-cache"}),
        ({"random_crop": True}, "6GiB", {"task.quantize": "fp8"}),
    ],
)
def test_it_changes_the_tasks_options_only_where_nothing_else_fits(demo, tmp_path, clips, memory, expected):
    # In bf16 this text encoder takes 7.5 GiB.
    sizes = {"text_encoder/config.json": {"d_ff": 2**21 * 5, "num_layers": 4}}
    model = changed_copy(demo / "wan", tmp_path / "wan", sizes)
    options = job(demo, model=str(model), text_length=1, clips=clips)
    plan = plan_of(options | {"device_memory": memory, "host_memory": "64GiB"})
    assert {name: value for name, value in plan["choice"]["changes"].items() if name.startswith("task.")} == expected
    if "task.cache" in expected:
        assert shlex.split(plan["cache_command"])[2:] == shlex.split(plan["command"])[2:]
    else:
        assert plan["cache_command"] is None
