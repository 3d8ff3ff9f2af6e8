"""Users' scripts with dstrainer's line, against the same without it. benchmarks/scripts.py tries every variant."""

import json
import subprocess
import sys

import pytest
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from safetensors.torch import load_file

import script_parity as parity
from cases import RunLog, assert_same_bits, train_here
from dstrainer.checkpoint.describe import describe
from dstrainer.checkpoint.locate import open_source
from dstrainer.cli import main
from script_parity import Variant
from tiny_models import tiny_llama, token_rows, write_rows

PLAIN = Variant("plain", 2)
TRAINER = Variant("trainer", 3)
DPO = Variant("dpo", 3)
LAYOUTS = {
    (1, "cpu"): [Variant("plain", 3, precision="fp16"), Variant("accelerate", 2), Variant("dpo", 2, lora=True)],
    (2, "cpu"): [PLAIN, Variant("configured", 1), TRAINER, Variant("sft", 2, lora=True), DPO],
    (1, "sim"): [Variant("trainer", 2, precision="bf16"), Variant("configured", 3)],
}
CASES = [(layout, variant) for layout, variants in LAYOUTS.items() for variant in variants]
each_case = pytest.mark.parametrize(("layout", "variant"), CASES, ids=str)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folders = {}

    def folder_of(layout):
        if layout not in folders:
            folder = tmp_path_factory.mktemp("scripts")
            outputs = parity.launch_beside_stock(folder, layout[0], LAYOUTS[layout], layout[1])
            (folder / "outputs.json").write_text(json.dumps([each.stdout for each in outputs]))
            folders[layout] = folder
        return folders[layout]

    return folder_of


@pytest.fixture
def pair(runs):
    return runs((2, "cpu"))


@each_case
def test_32_bit_state_gives_the_unmodified_scripts_run(runs, layout, variant):
    parity.check_32_bit_state(runs(layout), variant)


@each_case
def test_8_bit_state_follows_it_closely(runs, layout, variant):
    parity.check_8_bit_state(runs(layout), variant)


@each_case
def test_a_resume_goes_on_bit_for_bit(runs, layout, variant):
    parity.check_resume(runs(layout), variant)


@each_case
def test_a_run_that_began_without_the_line_resumes_with_it(runs, layout, variant):
    parity.check_32_bit_state(runs(layout), variant, "stock-resumed")


def test_rank_0_says_in_one_line_what_was_taken_over(pair):
    first, second = json.loads((pair / "outputs.json").read_text())
    lines = [line for line in first.splitlines() if line.startswith("dstrainer:")]
    assert len(lines) == 4 * len(LAYOUTS[2, "cpu"])
    assert "17,046 parameters in 2 group(s)" in lines[1] and "ZeRO-2" in lines[1] and "adamw8bit" in lines[1]
    assert "dstrainer:" not in second


def test_the_reference_model_is_left_alone(pair):
    assert parity.result(pair, DPO, "8-bit")["offloaded"] == ["model"]


def test_save_model_gives_the_trained_weights(pair):
    weights = parity.result(pair, TRAINER, "8-bit")["weights"]
    assert_same_bits(load_file(pair / f"{TRAINER}-8-bit" / "final" / "model.safetensors"), weights)


def test_deepspeeds_converter_and_ours_read_the_masters(pair, tmp_path):
    folder = pair / f"{PLAIN}-8-bit"
    masters = parity.result(pair, PLAIN, "8-bit")["saved_masters"]
    main(["export", str(folder), str(tmp_path / "out"), "--dtype", "fp32"])
    for converted in (
        load_file(tmp_path / "out" / "model.safetensors"),
        get_fp32_state_dict_from_zero_checkpoint(folder),
    ):
        assert_same_bits({name: converted[name] for name in masters}, masters)


def test_inspect_sees_the_8_bit_state(pair):
    described = describe(open_source(pair / f"{PLAIN}-8-bit"))
    assert described["step"] == parity.SAVED_STEP
    assert described["networks"]["model"]["optimizer_state"] == {"host8": 2 * 19 * 401, "fp32": 1808}


def test_dstrainer_train_resumes_with_the_8_bit_state(pair, tmp_path):
    tiny_llama().save_pretrained(tmp_path / "model")
    options = {"task.model": tmp_path / "model", "task.data": write_rows(tmp_path / "rows.jsonl", token_rows(40))}
    options |= {"resume": pair / f"{TRAINER}-8-bit", "max_steps": 3, "output_dir": tmp_path / "run"}
    # With these betas a step leaves the moments as they were, to within their rounding.
    train_here(options | {"precision": "fp32", "optimizer.betas": [0.999999, 0.999999], "optimizer.lr": 1e-9})
    key = "model/model.layers.0.mlp.up_proj.weight"
    moments = []
    for source in (open_source(options["resume"]), open_source(RunLog(tmp_path / "run").checkpoint(3))):
        assert source.tensors[key].encoding == "host8" and source.tensors[key].optimizer_step == source.step
        moments.append(torch.cat([piece.decode()[0] for piece in source.read_moments(key, 0, 4800)]))
    assert (moments[1] - moments[0]).norm() < 0.02 * moments[0].norm()


def test_the_integrations_import_neither_tasks_nor_the_training_loop():
    program = "import sys, dstrainer.integrations; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=120
    ).stdout.split()
    assert "dstrainer.update.updater" in modules
    assert not [name for name in modules if name.startswith(("dstrainer.tasks", "dstrainer.training"))]
