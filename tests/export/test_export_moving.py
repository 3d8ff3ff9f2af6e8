"""Runs move in from stock DeepSpeed and out to it, and dstrainer's own checkpoints become models."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from cases import RunLog, train_all, train_here
from dstrainer.checkpoint.locate import open_source
from dstrainer.cli import main
from export_tasks import PROBE
from exporting import assert_identical, deepspeed_saves, export, exported, refusal
from launching import SUPPORT, run_ranks
from odd_model import LEARNING_RATE
from probes import load_dump, probe

ODD = {
    "task": "export_tasks.Odd",
    "max_steps": 3,
    "global_batch_size": 6,
    "micro_batch_size": 3,
    "precision": "fp32",
    "max_grad_norm": 0,
    "gradient_checkpointing": False,
    "checkpoint.every": 1,
    "optimizer.name": "adamw",
    "optimizer.lr": LEARNING_RATE,
    "optimizer.weight_decay": 0.1,
    "optimizer.groups": [
        {"pattern": name, "no_decay": True, "lr_multiplier": 0.5} for name in ("*bias", "temperature")
    ],
}
LORA = {
    "task": "export_tasks.ProbedLM",
    "task.lora.rank": 4,
    "task.lora.modules_to_save": ["lm_head"],
    "deepspeed": "zero3",
    "max_steps": 3,
    "global_batch_size": 4,
    "micro_batch_size": 2,
    "precision": "fp32",
    "optimizer.name": "adamw",
    "optimizer.lr": 0.02,
    "validation.every": 3,
    "validation.max_samples": 2,
}
MOVES_IN = [("zero2", "zero3_offload"), ("zero3", "zero2"), ("zero3", "zero1")]
MOVES_OUT = [("own", 1), ("own", 2), ("own", 3), ("own_8bit", 2), ("zero2", 3), ("zero3", 2)]
EIGHT_BIT = {"optimizer.name": "adamw8bit", "deepspeed": "zero2_offload"}


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    return deepspeed_saves(tmp_path_factory)


@pytest.fixture(scope="module")
def runs(saves, language_job, tmp_path_factory):
    """dstrainer on two ranks. DeepSpeed's own runs have three."""
    folder = tmp_path_factory.mktemp("moving")
    cases = {
        **{f"{save}-{layout}": ODD | {"resume": saves / save, "deepspeed": layout} for save, layout in MOVES_IN},
        "in_8bit": ODD | EIGHT_BIT | {"resume": saves / "zero3"},
        "own": ODD | {"deepspeed": "zero3"},
        "own_8bit": ODD | EIGHT_BIT,
        "came": ODD | {"deepspeed": "zero0", "optimizer.name": "came", "max_steps": 1},
        "lora": LORA | language_job | {"task.logits_file": folder / "lora.pt"},
        "ema": LORA
        | language_job
        | {"task.logits_file": folder / "ema.pt", "ema.decay": 0.9, "validation.weights": "ema"},
    }
    train_all(2, [options | {"output_dir": folder / name} for name, options in cases.items()], folder)
    return folder


@pytest.fixture(scope="module")
def moved_out(saves, runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("universal")
    for name, stage in MOVES_OUT:
        checkpoint = RunLog(runs / name).checkpoint(2) if name.startswith("own") else saves / name
        said = export(checkpoint, folder / f"{name}-{stage}", "--format", "deepspeed-universal", "--stage", stage)
        assert "restores no frozen parameter" in said and "keeps its own groups" in said
    run_ranks(3, [SUPPORT / "deepspeed_loads_script.py", *sorted(folder.iterdir())])
    return folder


def assert_same_step(actual, expected):
    """A tied tensor may be there under one of its names only."""
    assert len(actual.keys() & expected.keys()) == 13
    for name in actual.keys() & expected.keys():
        torch.testing.assert_close(actual[name], expected[name], rtol=0, atol=1e-6)


@pytest.mark.parametrize(("save", "layout"), MOVES_IN)
def test_a_run_that_moved_in_takes_the_step_that_it_would_have(saves, runs, save, layout):
    run = RunLog(runs / f"{save}-{layout}")
    assert run.steps_with("loss") == [3]
    assert_same_step(run.weights(), torch.load(saves / f"{save}-step3.pt")["weights"])


@pytest.mark.parametrize(
    ("save", "options"),
    [
        ("trainer", {}),
        ("trainer_lora", {"task.lora.rank": 2, "task.lora.alpha": 8, "task.lora.target_modules": ["q_proj"]}),
    ],
)
def test_a_run_of_transformers_trainer_moves_in_with_its_settings(saves, language_job, tmp_path, save, options):
    options = language_job | options | {"resume": saves / save, "max_steps": 4, "optimizer.name": "adamw"}
    options |= {"output_dir": tmp_path, "callbacks": [probe("Dump")]}
    train_here(options | {"stop_at_step": 3})
    train_here(options)
    run, source, loaded = RunLog(tmp_path), open_source(saves / save), load_dump(tmp_path, "start", 2)
    assert run.steps_with("loss") == [3, 4] and set(loaded["steps"].values()) == {2}
    for key in loaded["steps"]:
        assert torch.equal(loaded["masters"][key], source.read(key, 0, source.tensors[key].numel))
    assert run.column("lr") == [source.run_state.optimizer["lr"]] * 2
    assert "schedule and data order are not carried over" in run.text
    assert ("lacks frozen weights" in run.text) == (save == "trainer_lora")


def test_inspect_prints_nothing_but_json_for_deepspeeds_checkpoints(saves, capsys):
    assert main(["inspect", str(saves / "zero3"), "--json", "--verify"]) == 0
    described = json.loads(capsys.readouterr().out)
    assert [described[key] for key in ("format", "step", "stage", "world_size")] == ["deepspeed", 2, 3, 3]


def test_moving_in_converts_the_moments_to_8_bits(saves, runs):
    assert open_source(runs / "in_8bit").tensors["model/up.weight"].encoding == "host8"
    before, after = (torch.load(saves / name)["weights"]["up.weight"] for name in ("zero3.pt", "zero3-step3.pt"))
    assert (RunLog(runs / "in_8bit").weights()["up.weight"] - after).norm() < 0.03 * (after - before).norm()


@pytest.mark.parametrize(("name", "stage"), [move for move in MOVES_OUT if move[0] != "own_8bit"])
def test_a_run_that_moved_out_takes_the_step_that_it_would_have(saves, runs, moved_out, name, stage):
    expected = RunLog(runs / name).weights() if name == "own" else torch.load(saves / f"{name}-step3.pt")["weights"]
    stepped = torch.load(moved_out / f"{name}-{stage}-stepped.pt")["weights"]
    assert_same_step({key: stepped[key] for key in RunLog(runs / "own").weights()}, expected)


def test_8_bit_moments_move_out_as_fp32(runs, moved_out):
    eight, full = (torch.load(moved_out / f"{name}-2-loaded.pt") for name in ("own_8bit", "own"))
    for moment in ("exp_avg", "exp_avg_sq"):
        for name, exact in full[moment].items():
            assert (eight[moment][name] - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("stage", [2, 3])
def test_a_universal_export_is_read_back_whole(runs, moved_out, stage):
    ours, again = open_source(RunLog(runs / "own").checkpoint(2)), open_source(moved_out / f"own-{stage}")
    assert (again.step, again.stage, again.tensors) == (2, stage, ours.tensors)
    for key, info in ours.tensors.items():
        assert torch.equal(again.read(key, 0, info.numel), ours.read(key, 0, info.numel))


def test_state_that_is_not_adams_does_not_move_out(saves, runs, tmp_path):
    options = ("--format", "deepspeed-universal", "--stage", "2")
    assert "CAME" in refusal(runs / "came", tmp_path / "out", *options)
    assert "no Adam state" in refusal(saves / "zero2_sgd", tmp_path / "out", *options)


@pytest.mark.parametrize("layout", ["adapter", "merged", "final"])
@pytest.mark.parametrize(("name", "weights", "final"), [("lora", "model", "final"), ("ema", "ema", "final-ema")])
def test_zero3_with_lora_and_a_trained_head(runs, language_job, name, weights, final, layout, tmp_path):
    folder = runs / name / final if layout == "final" else tmp_path
    if layout != "final":
        export(runs / name, folder, "--lora", layout, "--weights", weights)
    base = AutoModelForCausalLM.from_pretrained(language_job["task.model"])
    expected = torch.load(runs / f"{name}.pt")
    assert (base(PROBE).logits - expected).abs().max() > 0.1
    if layout == "merged":
        model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
    else:
        model = peft.PeftModel.from_pretrained(base, folder)
    torch.testing.assert_close(model(PROBE).logits, expected, rtol=0, atol=1e-5)


def test_the_average_differs_from_the_weights_and_final_is_the_last_export(runs, tmp_path):
    export(runs / "ema", tmp_path)
    assert_identical(exported(tmp_path), exported(runs / "ema/final"))
    average = exported(runs / "ema/final-ema")
    assert not any(torch.equal(average[name], tensor) for name, tensor in exported(tmp_path).items())
