"""`dstrainer plan`, and the warning of a run that will not fit. benchmarks/plan.py compares it with measured peaks."""

import shlex
import shutil
from types import SimpleNamespace

import psutil
import pytest
import torch
from transformers import LlamaConfig

from cases import RunLog, train_here, words
from dstrainer import UserError
from dstrainer.cli import command_parser
from dstrainer.cli.train import parse_job
from dstrainer.plan import startup_check
from dstrainer.plan.hardware import Hardware
from dstrainer.plan.parameter_shapes import take_inventory
from dstrainer.plan.planner import make_plan
from dstrainer.utils.host_memory import host_limit
from dstrainer.utils.sizes import GIB, parse_size
from duel_task import DUEL
from planning import plan_of
from tiny_models import write_rows
from toy_task import TOY


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """1.1B parameters, of which there is only the config."""
    folder = tmp_path_factory.mktemp("large")
    LlamaConfig(hidden_size=4096, intermediate_size=11008, num_hidden_layers=4, vocab_size=32000).save_pretrained(
        folder
    )
    data = write_rows(folder / "rows.jsonl", [[1] * 8, [1] * 1024])
    return {"task.model": folder, "task.data": data, "task.pack": False, "precision": "bf16", "accelerator": "cuda"}


def test_the_parts_follow_the_layout(large):
    alone = plan_of(large | {"global_batch_size": 1, "ema.decay": 0.99})
    count = alone["networks"]["model"]["trained"]
    assert count == 1_071_681_536 and alone["activations_counted"]
    host = {part: size / count for part, size in alone["parts"]["host"].items()}
    assert [host[part] for part in ("masters", "gradients", "moments", "ema")] == pytest.approx([2, 2, 2.03, 4], 0.01)
    assert alone["parts"]["device"]["weights"] == pytest.approx(2 * count, 0.01)
    shared = plan_of(large | {"deepspeed": "zero3_offload", "ranks": 8, "ranks_per_node": 4})
    assert shared["parts"]["device"]["weights"] == pytest.approx(2 * count / 8, 0.01)
    # Each rank's peak is the mapped model at start-up, which a node holds once. The node's is its ranks' state.
    own = shared["parts"]["host"]
    assert shared["host_bytes"] == pytest.approx(own["process"] + 2 * count, 0.01)
    state = own["masters"] + own["gradients"] + own["moments"]
    assert state == pytest.approx(6.03 * count / 8, 0.03)
    assert shared["node_host_bytes"] == pytest.approx(4 * (own["process"] + state + own["buckets"]), 0.01)


def test_activations_follow_the_batch_and_where_they_are_kept(large):
    def activations(place="device", **options):
        return plan_of(large | {"micro_batch_size": 8} | options)["parts"][place]["activations"]

    kept = activations(gradient_checkpointing=False)
    assert activations(gradient_checkpointing=False, micro_batch_size=16) == pytest.approx(2 * kept, 0.15)
    assert activations() < kept / 2
    assert activations("host", offload_activations=True) == 4 * 8 * 1024 * 4096 * 2


def test_a_cpu_without_bf16_sums_a_weights_gradient_in_fp32(large, monkeypatch):
    monkeypatch.setattr("dstrainer.zero.accelerator.fast_precisions", list)
    plan = plan_of(large | {"accelerator": "cpu", "task.seq_len": 8})
    assert plan["parts"]["host"]["activations"] == pytest.approx((2 + 4) * 32000 * 4096, 0.02)


def test_only_offloaded_activations_are_rounded_up_when_pinned(large):
    def rounding(**options):
        return plan_of(large | options)["parts"]["host"]["pinning"]

    assert rounding() == 0
    assert rounding(offload_activations=True, micro_batch_size=3) == 4 * (4 - 3) * 1024 * 4096 * 2


def test_zero2_fits_a_device_that_holds_the_weights_once(large):
    plan = plan_of(large | {"global_batch_size": 1})
    assert plan["peak_phases"]["device"] == "passes"
    assert plan["device_bytes"] < 3 * plan["networks"]["model"]["trained"]


def test_zero3_gathers_less_on_a_device_that_its_state_fills(large):
    def gathered(device_memory):
        plan = plan_of(
            large | {"deepspeed": "zero3", "ranks": 2, "micro_batch_size": 1, "device_memory": device_memory}
        )
        return plan["parts"]["device"]["buckets"]

    layer_bytes = 2 * 4096 * (4 * 4096 + 3 * 11008)
    assert gathered("80GiB") - gathered("5.5GiB") > 1.5 * layer_bytes


def test_it_names_the_fastest_preset_that_fits_in_a_command_that_parses(large):
    options = large | {"ranks": 2, "micro_batch_size": 1, "host_memory": "64GiB", "output_dir": "my run"}
    assert plan_of(options | {"device_memory": "80GB"})["fastest"] == "zero2"
    tight = plan_of(options | {"device_memory": "6GiB"})
    assert tight["fastest"] == "zero2_offload" and not tight["presets"]["zero3"]["fits"]
    command = shlex.split(tight["command"])
    assert command[:6] == ["deepspeed", "--num_gpus", "2", "--module", "dstrainer", "train"]
    _, config, _ = parse_job(command_parser("train"), command[6:])
    assert (config.deepspeed, config.output_dir) == ("zero2_offload", "my run")


def test_it_counts_every_network_and_foretells_the_checkpoint(tmp_path):
    options = DUEL | {"networks": {"critic": {"optimizer": "adamw8bit", "ema_decay": 0}}, "output_dir": tmp_path}
    plan = plan_of(options)
    assert plan["networks"]["features"] == {"trained": 0, "frozen": 6967} and len(plan["networks"]) == 3
    train_here(options)
    stored = sum(file.stat().st_size for file in RunLog(tmp_path).checkpoint(7).glob("*.safetensors"))
    assert plan["checkpoint_bytes"] == pytest.approx(stored, 0.05)


@pytest.mark.parametrize(
    ("text", "size"), [("24GiB", 24 * GIB), ("80 gb", 80e9), ("24", 24 * GIB), ("1.5T", 1.5e12), ("2000000", 2e6)]
)
def test_sizes_as_people_write_them(text, size):
    assert parse_size("host_memory", text) == size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host_memory": "lots"}, "--host_memory lots is not a size"),
        ({"drive_tbw": 0}, "--drive_tbw is 0"),
        ({"ranks": 0}, "--ranks is 0"),
        ({"ranks": 8, "ranks_per_node": 3}, "must divide --ranks"),
        ({"accelerator": "cpu", "device_memory": "1GB"}, "leave out --device_memory"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(UserError, match=message):
        plan_of(TOY | options)


@pytest.mark.parametrize(
    ("group", "mount", "file"),
    [
        ("0::/job/step", "cgroup2 cgroup2 rw", "memory.max"),
        ("4:memory:/job/step", "cgroup x rw,memory", "memory.limit_in_bytes"),
    ],
)
def test_a_limit_of_an_enclosing_cgroup_counts(tmp_path, monkeypatch, group, mount, file):
    (tmp_path / "self").mkdir()
    (tmp_path / "groups/job/step").mkdir(parents=True)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=9000 * 1024, available=8000 * 1024))
    (tmp_path / "self/cgroup").write_text(f"{group}\n")
    (tmp_path / "self/mountinfo").write_text(f"1 2 0:3 / {tmp_path}/groups rw - {mount}\n")
    (tmp_path / "groups/job/step" / file).write_text("max\n")
    assert host_limit(0, tmp_path) == (8000 * 1024, "that is available")
    (tmp_path / "groups/job" / file).write_text("5000\n")
    assert host_limit(0, tmp_path) == (5000, f"that {tmp_path}/groups/job/{file} allows")


@pytest.mark.parametrize(
    "options",
    [
        {"deepspeed": "zero2"},
        {"deepspeed": "zero2_offload", "ema.decay": 0.99},
        {"deepspeed": "zero2_offload", "lean_offload": False, "optimizer.name": "adamw"},
        {"deepspeed": "zero3", "precision": "fp32", "ema.decay": 0.99, "ema.placement": "sharded"},
        {"deepspeed": "zero3_offload_all", "accelerator": "cpu"},
        {"deepspeed": "zero3_nvme", "host_state_budget": "2GB", "ema.decay": 0.99},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_the_start_up_formula_counts_the_state_and_stays_below_the_plans_peak(large, options):
    parsed, config, _ = parse_job(command_parser("plan"), words(large | options))
    plan = make_plan(parsed.task, config, Hardware(4, 4, parsed.accelerator, None, None, 1))
    node_host, device = startup_check.minimum_memory(plan.settings, plan.inventory, plan.layout)
    assert node_host <= plan.estimate.node_host_bytes
    assert device <= plan.estimate.peaks["device"]
    state = sum(plan.estimate.parts[place, part] for place in ("host", "device") for part in ("masters", "moments"))
    assert node_host / 4 + device > state + plan.layout.process_bytes


def test_a_sparse_buffer_does_not_stop_the_start_up_check():
    parsed, config, _ = parse_job(command_parser("train"), words(TOY))
    network = torch.nn.Linear(2, 2)
    network.register_buffer("adjacency", torch.eye(2).to_sparse(), persistent=False)
    assert take_inventory(parsed.task, {"model": network}, config).buffer_bytes == 0


def test_train_warns_before_it_loads_a_model_that_fits_neither_memory_nor_disk(large, tmp_path):
    LlamaConfig(hidden_size=2**17, intermediate_size=2**19, num_hidden_layers=64).save_pretrained(tmp_path / "model")
    with pytest.raises(UserError, match="cannot load its weights"):
        train_here(large | {"accelerator": None, "task.model": tmp_path / "model", "output_dir": tmp_path / "run"})
    log = RunLog(tmp_path / "run").text
    assert "will not fit in host memory" in log and "will not fit on the disk" in log


def test_state_on_disk_counts_against_the_disk_and_not_against_memory(large, tmp_path, monkeypatch):
    def warnings(name, **options):
        with pytest.raises(UserError, match="cannot load its weights"):
            train_here(large | {"accelerator": None, "max_steps": 1, "output_dir": tmp_path / name} | options)
        log = RunLog(tmp_path / name).text
        return ["will not fit in host memory" in log, "will not fit on the disk" in log]

    # In memory: 8 bytes for each of 1.07B parameters, or 4. On the disk: 10 for checkpoint and model, or 14.
    monkeypatch.setattr(startup_check, "resident_bytes", lambda: 0)
    monkeypatch.setattr(startup_check, "host_limit", lambda used: (6e9, "that is available"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=13e9))
    assert warnings("memory") == [True, False]
    assert warnings("disk", deepspeed="zero3_nvme") == [False, True]


def test_a_users_task_is_weighed_too_and_a_run_that_fits_is_not_warned(tmp_path, monkeypatch):
    train_here(TOY | {"max_steps": 1, "output_dir": tmp_path / "roomy"})
    monkeypatch.setattr(
        startup_check.shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=9)
    )
    train_here(TOY | {"max_steps": 1, "output_dir": tmp_path / "full"})
    assert "will not fit" not in RunLog(tmp_path / "roomy").text
    assert "will not fit on the disk" in RunLog(tmp_path / "full").text
