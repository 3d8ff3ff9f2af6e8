"""What `dstrainer plan` chooses, and what it says of state on disk."""

import json
import os
import shlex

import pytest
from transformers import LlamaConfig

from cases import train_here
from dstrainer.plan.hardware import USABLE_SHARE
from dstrainer.plan.report import as_text
from planning import plan_of, plan_of_words
from tiny_models import tiny_llama, write_rows


def job_of(folder, tokens, **shape):
    LlamaConfig(**shape).save_pretrained(folder)
    data = write_rows(folder / "rows.jsonl", [[1] * tokens] * 80)
    return {"task.model": folder, "task.data": data, "task.seq_len": tokens, "task.pack": False, "precision": "bf16"}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A config of 2.1B parameters, in few tensors so that it is quick to trace."""
    shape = {"hidden_size": 8192, "intermediate_size": 32768, "num_hidden_layers": 2, "vocab_size": 1000}
    return job_of(tmp_path_factory.mktemp("wide"), 2048, **shape)


def plan_of_command(plan, **hardware):
    _, _, *train_words = shlex.split(plan["command"])
    return plan_of_words([*train_words, *(f"--{name}={size}" for name, size in hardware.items())])


def test_an_8b_llama_fits_24_gb_and_64_gb_without_a_disk(tmp_path):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
    options = job_of(tmp_path, 2048, vocab_size=128256, **shape) | {"micro_batch_size": 1}
    plan = plan_of(options | {"device_memory": "24GB", "host_memory": "64GB"})
    assert plan["networks"]["model"]["trained"] == 8_030_261_248
    assert plan["activations_counted"] and plan["accumulation"] == 8
    assert plan["fits"] and plan["state_on_disk"] is None
    assert plan["choice"]["changes"] == {}
    assert "The run fits as it is" in as_text(plan)


def test_it_takes_the_largest_micro_batch_that_fits_and_then_has_nothing_to_advise(job):
    hardware = {"device_memory": "10GB", "host_memory": "64GB"}
    plan = plan_of(job | hardware | {"global_batch_size": 16})
    size = plan["choice"]["micro_batch_size"]
    assert 1 < size < 16 and plan["fastest"] == "zero2_offload"
    again = plan_of_command(plan, **hardware)
    assert again["fits"] and again["choice"]["changes"] == {}
    assert again["device_bytes"] == plan["choice"]["device_bytes"]
    assert again["micro_batch_size"] * again["accumulation"] == 16
    doubled = {"global_batch_size": 16, "micro_batch_size": 2 * size, "offload_activations": True}
    assert plan_of(job | doubled | {"accelerator": "cuda"})["device_bytes"] > USABLE_SHARE * 10e9


def test_it_offloads_activations_only_where_they_do_not_fit(tmp_path):
    shape = {"hidden_size": 8192, "intermediate_size": 8192, "num_hidden_layers": 4, "vocab_size": 1000}
    options = job_of(tmp_path, 2048, **shape) | {"global_batch_size": 1}
    roomy = plan_of(options | {"offload_activations": True, "device_memory": "8GB"})
    assert roomy["choice"]["changes"] == {"offload_activations": False}
    kept = roomy["choice"]["device_bytes"]
    # Of four layers' inputs, those at work and the prefetched ones stay on the device.
    assert kept - roomy["device_bytes"] == pytest.approx(2 * 2048 * 8192 * 2, rel=0.01)
    tight = plan_of(options | {"device_memory": int(kept / USABLE_SHARE) - 1000})
    assert tight["choice"]["changes"] == {"offload_activations": True}


def test_only_the_excess_goes_to_the_disk(job):
    hardware = {"device_memory": "10GB", "host_memory": "12GB"}
    plan = plan_of(job | hardware | {"global_batch_size": 1, "max_epochs": 2, "drive_tbw": 600})
    choice = plan["choice"]
    assert list(choice["changes"]) == ["deepspeed", "host_state_budget"] and plan["fastest"] == "zero3_nvme"
    assert 0 <= USABLE_SHARE * 12e9 - choice["node_host_bytes"] < 0.12e9
    disk = choice["state_on_disk"]
    assert disk["steps"] == 160
    assert disk["drive_life_used"] == pytest.approx(160 * disk["bytes"] / 600e12)
    assert f"160 steps use {disk['drive_life_used']:.2%} of a drive rated for 600 TB" in as_text(plan)
    assert plan_of_command(plan, accelerator="cuda")["state_on_disk"]["bytes"] == disk["bytes"]


def test_weights_that_the_device_cannot_hold_go_to_the_host_and_a_needless_disk_is_dropped(job, tmp_path):
    options = job | {"global_batch_size": 1, "device_memory": "4GB", "offload_dir": str(tmp_path)}
    tight = plan_of(options | {"host_memory": "14GB"})
    assert tight["fastest"] == "zero3_offload_all"
    assert tight["choice"]["state_on_disk"]["folder"] == str(tmp_path)
    roomy = plan_of(options | {"host_memory": "64GB"})
    assert roomy["state_on_disk"] and plan_of_command(roomy, accelerator="cuda")["state_on_disk"] is None


def test_a_deepspeed_file_that_is_as_good_as_the_preset_stays(job, tmp_path):
    file = tmp_path / "ds.json"
    file.write_text(json.dumps({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}))
    plan = plan_of(job | {"global_batch_size": 1, "deepspeed": file, "device_memory": "12GB"})
    assert plan["choice"]["changes"] == {} and str(file) in plan["command"]


def test_when_nothing_fits_it_names_only_remedies_that_the_run_lacks(job):
    options = job | {"global_batch_size": 1, "device_memory": "100MB"}
    plan = plan_of(options | {"optimizer.name": "adamw"})
    assert plan["command"] is None and "No preset fits" in as_text(plan)
    assert plan["remedies"] == ["--optimizer.name adamw8bit", "LoRA", "shorter samples", "more ranks or nodes"]
    assert plan_of(options | {"task.lora.rank": 4})["remedies"] == ["shorter samples", "more ranks or nodes"]


@pytest.mark.parametrize("options", [{"precision": "fp32"}, {"precision": "bf16", "host_state_budget": "5MB"}])
def test_it_foretells_what_a_run_reserves_and_writes(tmp_path, monkeypatch, options):
    reserved = []
    written = []

    def reserve(descriptor, start, size, real=os.posix_fallocate):
        reserved.append(size)
        real(descriptor, start, size)

    def write(*arguments, real=os.pwritev):
        written.append(real(*arguments))
        return written[-1]

    tiny_llama(hidden_size=256, intermediate_size=1024, num_hidden_layers=2).save_pretrained(tmp_path / "model")
    data = write_rows(tmp_path / "rows.jsonl", [[1, 2, 3]] * 4)
    options = options | {"task.model": tmp_path / "model", "task.data": data, "task.pack": False}
    options |= {"global_batch_size": 1, "max_steps": 4, "ema.decay": 0.9, "ema.every": 2, "checkpoint.enabled": False}
    options |= {"offload_dir": str(tmp_path), "output_dir": tmp_path / "run"}
    disk = plan_of(options)["state_on_disk"]
    monkeypatch.setattr(os, "posix_fallocate", reserve)
    monkeypatch.setattr(os, "pwritev", write)
    train_here(options)
    assert reserved == [pytest.approx(disk["bytes"], rel=0.03)]
    # The EMA is also written once at the start.
    ema = 2 * (disk["bytes"] - disk["written_bytes_per_step"])
    assert sum(written) - ema == pytest.approx(disk["written_bytes"], rel=0.03)
