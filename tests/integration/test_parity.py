"""Every layout learns what a plain PyTorch loop learns."""

import math

import pytest
import torch

import layouts
from cases import RunLog, train_all
from reference import language_trajectory, of_network, toy_trajectory
from tiny_models import token_rows
from toy_task import TOY, Toy

STEPS = 5
LANGUAGE = {
    "max_steps": STEPS,
    "global_batch_size": 7,
    "micro_batch_size": 2,
    "precision": "fp32",
    "max_grad_norm": 0.5,
    "optimizer.name": "adamw",
    "optimizer.lr": 0.003,
    "optimizer.betas": [0.8, 0.95],
    "optimizer.weight_decay": 0.2,
    "optimizer.groups": [
        {"pattern": "*norm*", "no_decay": True, "lr_multiplier": 3.0},
        {"pattern": "model.layers.0.mlp.up_proj.*", "frozen": True},
    ],
    "schedule.name": "cosine",
    "schedule.warmup_steps": 2,
    "schedule.min_ratio": 0.1,
}
SIXTEEN_BIT = ["zero0", "zero1", "zero2_offload", "zero3", "zero3_offload_all"]
EIGHT_BIT = ["zero0", "zero2", "round_robin", "zero3", "sub_groups"]
LORA = {"task.lora.rank": 4, "task.lora.modules_to_save": ["norm"], "optimizer.groups": None, "optimizer.eps": 1e-6}


@pytest.fixture(scope="module", params=[1, 2, 3], ids="{}-ranks".format)
def runs(request, language_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parity")
    language, toy = language_job | LANGUAGE, TOY | {"max_steps": STEPS, "optimizer.name": "adamw"}
    variants = {
        "plain": (language | {"gradient_checkpointing": False}, layouts.PRESETS[2:]),
        "recomputed": (language, layouts.ALL),
        "lora": (language | LORA, ["zero2_offload", "zero3_offload"]),
        "toy": (toy, layouts.ALL),
        "joint": (toy | {"task.train_teacher": True}, ["zero3"]),
        "bf16": (toy | {"precision": "bf16"}, SIXTEEN_BIT),
        "fp16": (toy | {"precision": "fp16"}, SIXTEEN_BIT),
        "8bit": (toy | {"optimizer.name": "adamw8bit"}, EIGHT_BIT),
        "came": (toy | {"optimizer.name": "came"}, ["zero0"]),
    }
    cases = [
        options | {"deepspeed": layouts.layout(name, folder), "output_dir": folder / variant / name}
        for variant, (options, names) in variants.items()
        for name in names
    ]
    train_all(request.param, cases, folder)
    return lambda variant, name: RunLog(folder / variant / name)


@pytest.fixture(scope="module")
def language_reference(language_job):
    def make_optimizer(model):
        model.model.layers[0].mlp.up_proj.requires_grad_(False)
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        groups = [
            {"params": [p for name, p in trained.items() if "norm" not in name]},
            {"params": [p for name, p in trained.items() if "norm" in name], "weight_decay": 0.0, "lr": 0.009},
        ]
        return torch.optim.AdamW(groups, lr=0.003, betas=(0.8, 0.95), weight_decay=0.2)

    def lr_ratio(step):
        return (step + 1) / 2 if step < 2 else 0.1 + 0.45 * (1 + math.cos(math.pi * (step - 2) / 3))

    rows, val_rows = token_rows(20), token_rows(7, seed=1)
    return language_trajectory(
        language_job["task.model"], rows, val_rows, make_optimizer, STEPS, 7, max_norm=0.5, lr_ratio=lr_ratio
    )


@pytest.fixture(scope="module")
def toy_reference():
    return toy_trajectory(Toy(), STEPS)


def assert_weights_close(run, expected, atol, folder="final"):
    weights = run.weights(folder)
    torch.testing.assert_close({name: weights[name] for name in expected}, expected, rtol=0, atol=atol)


@pytest.mark.parametrize(
    ("variant", "name"), [*(("plain", name) for name in layouts.PRESETS[2:]), *(("recomputed", n) for n in layouts.ALL)]
)
def test_language_model_in_fp32(runs, language_reference, variant, name):
    run = runs(variant, name)
    assert min(language_reference.norms) > 0.5, "clipping must take part"
    assert run.steps_with("loss") == list(range(1, STEPS + 1))
    assert run.column("loss") == pytest.approx(language_reference.losses, abs=1e-5)
    assert run.column("grad_norm") == pytest.approx(language_reference.norms, rel=1e-4)
    assert run.column("val_loss") == pytest.approx([language_reference.val_loss], abs=1e-5)
    assert_weights_close(run, language_reference.weights[-1], 2e-4)


def test_lora_learns_the_same_under_both_stages(runs, language_reference):
    two, three = runs("lora", "zero2_offload"), runs("lora", "zero3_offload")
    assert two.column("loss")[0] == pytest.approx(language_reference.losses[0], abs=1e-5)
    assert three.column("loss") == pytest.approx(two.column("loss"), abs=1e-5)
    assert all(weight.any() for weight in two.weights().values())
    assert_weights_close(three, two.weights(), 1e-4)


@pytest.mark.parametrize("name", layouts.ALL)
def test_frozen_teacher_tied_weights_and_augmentation(runs, toy_reference, name):
    run = runs("toy", name)
    assert run.column("loss") == pytest.approx(toy_reference.losses, abs=1e-5)
    assert_weights_close(run, of_network(toy_reference.weights[-1], "student"), 1e-4)


def test_two_trained_networks(runs):
    run, expected = runs("joint", "zero3"), toy_trajectory(Toy(train_teacher=True), STEPS)
    assert run.column("loss") == pytest.approx(expected.losses, abs=1e-5)
    for network in ("student", "teacher"):
        assert_weights_close(run, of_network(expected.weights[-1], network), 1e-4, f"final/{network}")


@pytest.mark.parametrize("name", SIXTEEN_BIT)
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.03), ("fp16", 0.005)])
def test_sixteen_bit_weights_with_fp32_masters(runs, toy_reference, precision, tolerance, name):
    run = runs(precision, name)
    assert run.column("loss") == pytest.approx(toy_reference.losses, rel=tolerance)
    assert run.column("grad_norm") == pytest.approx(toy_reference.norms, rel=tolerance)
    master = run.weights()["first.weight"]
    assert (master != master.half().float()).float().mean() > 0.9


@pytest.mark.parametrize("name", EIGHT_BIT)
def test_eight_bit_state(runs, toy_reference, name):
    run = runs("8bit", name)
    assert ("fused host kernel" if name in ("round_robin", "sub_groups") else "bitsandbytes") in run.text
    assert run.column("loss") == pytest.approx(toy_reference.losses, rel=0.01)
    start, end = (toy_reference.weights[step]["student.third.weight"] for step in (0, -1))
    assert 0 < (run.weights()["third.weight"] - end).norm() < 0.05 * (end - start).norm()


def test_came(runs):
    from came_pytorch import CAME

    expected = toy_trajectory(Toy(), STEPS, CAME)
    assert runs("came", "zero0").column("loss") == pytest.approx(expected.losses, rel=1e-4)
