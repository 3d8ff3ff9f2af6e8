"""Lean offload changes where the gradient lies, and not one bit of the result."""

import json

import pytest
import torch

from cases import RunLog, assert_same_bits, train_all, train_here
from dstrainer import Callback
from dstrainer.zero import gather_limits
from dstrainer.zero.patches.grad_norm import gradient_norm
from dstrainer.zero.patches.host_gradients import HostGradients
from layouts import layout
from probes import load_dump, probe
from toy_task import TOY

RUN = TOY | {
    "task": "toy_task.Fickle",
    "task.poisoned": [3],
    "max_steps": 4,
    "precision": "bf16",
    "callbacks": [probe("Dump")],
}
VARIANTS = {
    "zero1": ("zero1_offload", {"micro_batch_size": 2}),
    "zero2": ("zero2_offload", {"micro_batch_size": 12}),
    "zero2-accumulated-fp16": ("round_robin", {"micro_batch_size": 2, "precision": "fp16"}),
    "zero2-adamw": ("zero2_offload", {"optimizer.name": "adamw"}),
    "zero3": ("zero3_offload_all", {"micro_batch_size": 12}),
    "zero3-accumulated-fp16": ("sub_groups", {"micro_batch_size": 2, "precision": "fp16"}),
    "zero2-fp32": ("zero2_offload", {"micro_batch_size": 2, "precision": "fp32"}),
    "zero3-fp32": ("zero3_offload", {"micro_batch_size": 2, "precision": "fp32"}),
    "zero3-partly-fp32": ("kept_in_fp32", {"micro_batch_size": 2}),
    "zero3-tied-leaf": ("tied_leaf", {"micro_batch_size": 2}),
    "zero3-all-reduced": ("all_reduced", {"micro_batch_size": 2}),
}


@pytest.fixture(scope="module", params=[1, 2, 3], ids="{}-ranks".format)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lean")
    cases = [
        RUN | options | {"deepspeed": layout(preset, folder), "lean_offload": on, "output_dir": folder / name / str(on)}
        for name, (preset, options) in VARIANTS.items()
        for on in (True, False)
    ]
    train_all(request.param, cases, folder)
    return folder


@pytest.mark.parametrize("name", VARIANTS)
def test_on_and_off_give_the_same_bits(folder, name):
    lean, stock = (RunLog(folder / name / str(on)) for on in (True, False))
    assert "lean offload            on" in lean.text and "off: --lean_offload is false" in stock.text
    assert lean.column("skipped") and lean.column("loss") == stock.column("loss")
    assert lean.column("grad_norm") == stock.column("grad_norm")
    for kind in ("masters", "weights"):
        assert_same_bits(*(load_dump(run.folder, "end", 4)[kind] for run in (lean, stock)))


@pytest.mark.parametrize(
    ("zero", "extra", "dtypes", "reason"),
    [
        ({"stage": 2}, {}, {torch.bfloat16}, "on"),
        ({"stage": 3}, {}, {torch.bfloat16}, "on"),
        ({"stage": 2}, {"grad_accum_dtype": "fp32"}, {torch.float32}, "off: the config asks for accumulation"),
        ({"stage": 3}, {"keep_in_fp32_modules": ["unused"]}, {torch.bfloat16, torch.float32}, "on"),
    ],
)
def test_there_is_no_fp32_gradient_unless_the_config_needs_one(tmp_path, zero, extra, dtypes, reason):
    class Look(Callback):
        def on_step_end(self, trainer, metrics):
            self.dtypes = {master.grad.dtype for master in trainer._run.engine._fragments.by_flat_masters}

    file = {"zero_optimization": zero | {"offload_optimizer": {"device": "cpu"}}, "data_types": extra}
    (tmp_path / "ds.json").write_text(json.dumps(file))
    options = TOY | {"precision": "bf16", "max_steps": 1, "deepspeed": tmp_path / "ds.json", "output_dir": tmp_path}
    train_here(options, look := Look())
    assert look.dtypes == dtypes and f"lean offload            {reason}" in RunLog(tmp_path).text


@pytest.mark.parametrize(
    ("stated", "resolved"),
    [({}, [64_000_000, 0]), ({"stage3_max_live_parameters": 7, "stage3_max_reuse_distance": 5}, [7, 5])],
)
def test_zero3_holds_few_gathered_weights_unless_the_file_says_so(tmp_path, stated, resolved):
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}} | stated
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
    train_here(TOY | {"max_steps": 1, "deepspeed": tmp_path / "ds.json", "output_dir": tmp_path})
    written = json.loads((tmp_path / "ds_config.json").read_text())["zero_optimization"]
    assert [written["stage3_max_live_parameters"], written["stage3_max_reuse_distance"]] == resolved


@pytest.mark.parametrize(
    ("layer", "free_gib", "limits"),
    [
        (0, None, [64_000_000, 0]),
        (13_000_000, 80, [64_000_000, 26_000_000]),
        (218_000_000, 8, [436_000_000, 436_000_000]),
        # Room for one layer, but not for the next beside it.
        (218_000_000, 2, [268_435_456, 436_000_000]),
        (218_000_000, 1, [134_217_728, 0]),
    ],
)
def test_zero3_keeps_a_recomputed_layer_if_a_quarter_of_the_free_memory_holds_it(layer, free_gib, limits):
    assert list(gather_limits.choose_limits(layer, 2, free_gib and free_gib << 30).values()) == limits


@pytest.mark.parametrize("is_last_pass", [True, False])
def test_a_sum_is_measured_as_it_ends_however_many_gradients_reach_it(is_last_pass):
    twice, unused = (torch.nn.Parameter(torch.zeros(2)) for _ in range(2))
    gradients = HostGradients({twice: torch.ones(2), unused: torch.ones(2)})
    gradients.add(twice, torch.tensor([1.0, 2.0]))
    gradients.is_last_pass = is_last_pass
    gradients.add(twice, torch.tensor([2.0, 2.0]))
    assert gradients.finish() == {twice: 25, unused: 0}


def test_a_norm_taken_in_windows_is_the_whole_ones():
    gradient = torch.randn(200_001).bfloat16()
    assert gradient_norm(gradient).item() == pytest.approx(gradient.double().norm().item(), rel=1e-12)
    gradient[-1] = torch.nan
    assert gradient_norm(gradient).isnan() and gradient_norm(gradient[:0]) == 0
