"""Ranks that use different parameters get the gradient of plain PyTorch, or under ZeRO-3 a message."""

import json
import time
from types import SimpleNamespace

import pytest
import torch
from transformers import OPTConfig, OPTForCausalLM

import launching
from cases import RunLog, callback, train_all, words
from dstrainer import Callback
from dstrainer.data.order import shuffled_index
from dstrainer.utils.seeding import seed_host
from reference import plain_loop
from routed_tasks import AgreedBranch, Branch, Routed

STEPS = 4
BATCH = 6
EXACT = {"precision": "fp32", "optimizer.name": "adamw", "optimizer.lr": 0.01, "optimizer.eps": 1e-5}
ROUTED = EXACT | {"task": "routed_tasks.Routed", "max_steps": STEPS, "global_batch_size": BATCH}
BRANCH = EXACT | {"task": "routed_tasks.Branch", "max_steps": 8, "global_batch_size": 2}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
SMALL = {"reduce_bucket_size": 1000}
LEAVES = {"stage": 3, "stage3_param_persistence_threshold": 0, "leaf_module": {"classes": ["RoutedModel", "Heads"]}}
LAYOUTS = {
    "zero0": ({"stage": 0}, {}),
    "zero1": ({"stage": 1, **SMALL}, {}),
    "zero1-overlap": ({"stage": 1, "overlap_comm": True, **SMALL, **OFFLOAD}, {}),
    "zero1-overlap-not-lean": ({"stage": 1, "overlap_comm": True, **SMALL, **OFFLOAD}, {"lean_offload": False}),
    "zero2": ({"stage": 2, **SMALL}, {}),
    "zero2-one-bucket": ({"stage": 2, "contiguous_gradients": False}, {}),
    "zero2-lean": ({"stage": 2, "overlap_comm": True, "round_robin_gradients": True, **SMALL, **OFFLOAD}, {}),
    "zero2-not-lean": ({"stage": 2, **SMALL, **OFFLOAD}, {"lean_offload": False}),
    "zero2-reentrant": ({"stage": 2, **SMALL, **OFFLOAD}, {"task.reentrant": True}),
    "zero3-leaf": (LEAVES, {}),
    "zero3-leaf-lean": (LEAVES | OFFLOAD, {}),
    "zero3-leaf-reentrant": (LEAVES, {"task.reentrant": True}),
}


def config_file(folder, name, zero):
    path = folder / f"{name}.json"
    path.write_text(json.dumps({"zero_optimization": zero}))
    return path


def plain(task, steps, batch_size):
    seed_host(0, "build")
    networks = task.build_networks(SimpleNamespace(dtype=torch.float32))
    model = networks["model"]
    samples = task.train_data()

    def mean_loss(places):
        task.begin_step(SimpleNamespace(number=places.start // batch_size))
        chosen = [samples[shuffled_index(place, len(samples), 0)] for place in places]
        return sum(task.loss(networks, task.collate([sample])) for sample in chosen) / len(chosen)

    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-5, weight_decay=0)
    return plain_loop(model, optimizer, mean_loss, steps, batch_size)


def assert_follows(run, expected):
    assert run.column("grad_norm") == pytest.approx(expected.norms, rel=1e-4)
    torch.testing.assert_close(run.weights(), expected.weights[-1], atol=2e-5, rtol=0)


class HeldGradients(Callback):
    """The most of the parameters that have held a gradient at once, as a share."""

    def on_start(self, trainer):
        parameters = list(trainer.networks["model"].parameters())
        self.most = 0

        def look(parameter):
            self.most = max(self.most, sum(each.grad is not None for each in parameters) / len(parameters))

        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(look)

    def on_step_end(self, trainer, metrics):
        trainer.log({"held": max(trainer.all_gather(self.most))})


@pytest.fixture(scope="module", params=[(1, "cpu"), (3, "cpu"), (2, "sim")], ids="{0[0]}-{0[1]}".format)
def runs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unused")
    cases = []
    for name, (zero, options) in LAYOUTS.items():
        cases.append(ROUTED | options | {"deepspeed": config_file(folder, name, zero), "output_dir": folder / name})
    cases[list(LAYOUTS).index("zero2-lean")]["callbacks"] = [callback("test_unused_parameters.HeldGradients")]
    cases += [
        BRANCH | {"output_dir": folder / "branch"},
        BRANCH | {"deepspeed": folder / "zero3-leaf.json", "output_dir": folder / "branch-leaf"},
        BRANCH | {"task": "routed_tasks.AgreedBranch", "deepspeed": "zero3", "output_dir": folder / "agreed"},
    ]
    ranks, device = request.param
    train_all(ranks, cases, folder, device=device)
    return folder


@pytest.mark.parametrize("name", LAYOUTS)
def test_routed_experts_train_as_in_plain_pytorch(runs, name):
    assert_follows(RunLog(runs / name), plain(Routed(), STEPS, BATCH))


@pytest.mark.parametrize(("name", "task"), [("branch", Branch), ("branch-leaf", Branch), ("agreed", AgreedBranch)])
def test_two_heads_each_get_their_own_gradient(runs, name, task):
    assert_follows(RunLog(runs / name), plain(task(), 8, 2))


def test_few_gradients_wait_for_their_turn(runs):
    # A rank uses about a third of them, and a bucket holds some.
    assert max(RunLog(runs / "zero2-lean").column("held")) < 0.2


@pytest.fixture(scope="module")
def layerdrop(language_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("layerdrop")
    sizes = {"vocab_size": 97, "hidden_size": 32, "ffn_dim": 48, "num_attention_heads": 2, "word_embed_proj_dim": 32}
    OPTForCausalLM(OPTConfig(**sizes, num_hidden_layers=4, layerdrop=0.3)).save_pretrained(folder)
    return language_job | EXACT | {"task.model": folder, "max_steps": 6, "global_batch_size": 4}


def test_layerdrop_gives_what_stage_0_gives(layerdrop, tmp_path):
    """Stage 0 reduces every parameter in a fixed order, and draws the same layers."""
    leaf = config_file(tmp_path, "leaf", {"stage": 3, "leaf_module": {"classes": ["OPTDecoder"]}})
    layouts = {"zero0": "zero0", "zero2": "zero2_offload", "leaf": leaf}
    train_all(2, [layerdrop | {"deepspeed": v, "output_dir": tmp_path / k} for k, v in layouts.items()], tmp_path)
    for name in ("zero2", "leaf"):
        torch.testing.assert_close(RunLog(tmp_path / name).weights(), RunLog(tmp_path / "zero0").weights())


@pytest.mark.parametrize(
    ("task", "named"),
    [
        ("Branch", ["model/up", "model/down", '["Heads"]']),
        ("LateBranch", ["model/up", "model/down", '["Heads"]']),
        (None, ["model/model.decoder.layers.", '["OPTDecoder"]']),
    ],
)
def test_zero3_ends_quickly_with_the_module_and_the_remedy(layerdrop, tmp_path, task, named):
    options = BRANCH | {"task": f"routed_tasks.{task}"} if task else layerdrop
    zero = config_file(tmp_path, "zero3", {"stage": 3, "stage3_param_persistence_threshold": 0})
    command = ["-m", "dstrainer", "train", *words(options | {"deepspeed": zero, "output_dir": tmp_path / "run"})]
    results = launching.finish_ranks(launching.start_ranks(2, command), 200)
    output = "".join(result.stdout for result in results)
    assert [result.returncode for result in results] == [2, 2], output
    (message,) = (line for line in output.splitlines() if line.startswith("error:"))
    assert all(each in message for each in [*named, "zero2_offload"]), message
    assert "Traceback" not in output
    assert time.time() - (tmp_path / "run" / "metrics.jsonl").stat().st_mtime < 30
