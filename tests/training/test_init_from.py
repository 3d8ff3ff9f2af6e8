import pytest
import torch
from safetensors.torch import save_file

from cases import RunLog, assert_same_bits, train_all, train_here
from dstrainer import UserError
from probes import load_dump, probe
from toy_task import TOY

RUN = TOY | {"max_steps": 1, "seed": 7, "callbacks": [probe("Dump")], "ema.decay": 0.5}


@pytest.fixture(scope="module")
def donor(tmp_path_factory):
    run = RunLog(tmp_path_factory.mktemp("donor"))
    train_here(TOY | {"max_steps": 3, "ema.decay": 0.9, "output_dir": run.folder})
    return run


def assert_started_from(folder, weights):
    start = load_dump(folder, "start", 0)
    live = start["masters"] | start["buffers"]
    for name, weight in weights.items():
        assert_same_bits(live[f"student/{name}"].flatten(), weight.flatten())
    assert_same_bits(start["ema"]["student/third.weight"], weights["third.weight"].flatten())
    assert set(start["steps"].values()) == {0}


def test_every_kind_of_file_on_sharded_ranks(donor, tmp_path):
    weights = donor.weights()
    # A state dict holds tied tensors under both names.
    state = {
        f"module.{name}": weight for name, weight in (weights | {"second.weight": weights["first.weight"]}).items()
    }
    torch.save(state, tmp_path / "state.pt")
    sources = {
        "checkpoint": {"init_from": donor.folder},
        "ema": {"init_from": donor.checkpoint(3), "init.weights": "ema"},
        "folder": {"init_from": donor.folder / "final"},
        "safetensors": {"init_from": donor.folder / "final" / "model.safetensors"},
        "state-dict": {"init_from": tmp_path / "state.pt", "init.rename": {r"^module\.": ""}},
    }
    cases = [
        RUN | options | {"deepspeed": "zero3_offload", "output_dir": tmp_path / name}
        for name, options in sources.items()
    ]
    train_all(2, cases, tmp_path)
    for name in sources:
        assert_started_from(tmp_path / name, donor.weights("final-ema" if name == "ema" else "final"))


def test_mismatches_are_reported_together_and_tolerated_by_choice(donor, tmp_path):
    weights = donor.weights()
    fitting = {name: weight for name, weight in weights.items() if name not in ("gain", "head.bias")}
    untied = {"second.weight": weights["first.weight"] + 1}
    save_file(fitting | untied | {"head.bias": torch.zeros(9), "extra": torch.zeros(1)}, tmp_path / "odd.safetensors")
    options = RUN | {"init_from": tmp_path / "odd.safetensors", "output_dir": tmp_path / "run"}
    with pytest.raises(UserError) as refusal:
        train_here(options | {"init.allow": ["missing"]})
    for part in (
        "1 missing: student/gain",
        "2 unexpected: student/extra, student/second.weight",
        "1 misshapen: student/head.bias",
    ):
        assert part in str(refusal.value)
    train_here(options | {"init.allow": ["missing", "unexpected", "misshapen"]})
    assert_started_from(tmp_path / "run", fitting | {"gain": torch.tensor(1.0)})
    assert "Tolerated by --init.allow" in RunLog(tmp_path / "run").text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init.rename": {"^": "x."}, "init.allow": ["missing", "unexpected"]}, "does not fit the model"),
        ({"init.rename": {"(": ""}}, "--init.rename: '\\('"),
        ({"init.rename": {"third": "head"}}, "gives both"),
        ({"init.weights": "ema"}, "holds no EMA weights"),
        ({"init.network": "pupil"}, "networks are student, teacher"),
        ({"task.train_teacher": True}, "Choose with --init.network"),
    ],
)
def test_refusals(donor, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        train_here(RUN | {"init_from": donor.folder / "final", "output_dir": tmp_path} | options)


def test_a_checkpoint_of_the_run_comes_before_init_from(donor, tmp_path):
    options = RUN | {"init_from": donor.folder, "output_dir": tmp_path, "max_steps": 2}
    train_here(options | {"stop_at_step": 1})
    train_here(options)
    assert_same_bits(load_dump(tmp_path, "start", 1)["masters"], load_dump(tmp_path, "end", 1)["masters"])
