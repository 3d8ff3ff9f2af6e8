"""Checkpoints of stock DeepSpeed, read back and compared with what its engine held in memory."""

import itertools
import shutil
import sys

import peft
import pytest
import torch
from safetensors.torch import load_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from dstrainer.checkpoint.formats.deepspeed.find import open_deepspeed
from dstrainer.checkpoint.run_state import RunState
from exporting import as_fp32, assert_identical, deepspeed_saves, export, exported, refusal
from launching import run
from odd_model import LEARNING_RATE, OddModel
from tiny_models import tiny_llama

WITH_ADAM = [
    "zero1",
    "zero1_bf16",
    "zero2",
    "zero2_round_robin",
    "zero2_aligned",
    "zero2_elastic",
    "zero2_fp16",
    "zero2_8bit",
    "zero2_ungrouped",
    "zero3",
    "zero3_sub_groups",
    "zero3_fp16",
    "zero3_8bit",
    "universal2",
    "universal3",
    "lightning",
    "accelerate",
    "trainer",
]


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    return deepspeed_saves(tmp_path_factory)


def live(saves, case):
    return torch.load(saves / f"{case}.pt")


@pytest.mark.parametrize("case", [*WITH_ADAM, "zero2_sgd", "zero2_no_step"])
def test_every_tensor_is_exported_bit_for_bit(saves, case, tmp_path):
    export(saves / case, tmp_path, "--copy_tied")
    assert_identical(exported(tmp_path), as_fp32(live(saves, case)["weights"]))


@pytest.mark.parametrize("case", WITH_ADAM)
def test_any_range_has_the_engines_masters_and_moments(saves, case):
    source, expected = open_deepspeed(saves / case), live(saves, case)
    trained = {key: info for key, info in source.tensors.items() if info.role == "trained"}
    names = {name for key, info in trained.items() for name in (key, *info.aliases)}
    assert names == {f"model/{name}" for name in expected["trained"]}
    assert source.step == 2
    for key, info in trained.items():
        assert (info.encoding, info.optimizer_step) == ("fp32", 2)
        name = key.removeprefix("model/")
        for start, stop in itertools.combinations(sorted({0, info.numel // 7, info.numel * 3 // 4, info.numel}), 2):
            pieces = source.read_moments(key, start, stop)
            bounds = list(itertools.accumulate((piece.length for piece in pieces), initial=start))
            assert [*(piece.offset for piece in pieces), stop] == bounds
            exp_avg, exp_avg_sq = map(torch.cat, zip(*(piece.decode() for piece in pieces), strict=True))
            read = {"weights": source.read(key, start, stop), "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
            assert_identical(read, {state: expected[state][name].flatten()[start:stop] for state in read})
    source.verify()


@pytest.mark.parametrize("stage", [2, 3])
def test_counters_and_settings_after_an_overflow(saves, stage):
    source = open_deepspeed(saves / f"zero{stage}_fp16")
    assert (source.stage, source.world_size, source.step) == (stage, 3, 2)
    scaler = source.run_state.loss_scaler
    assert (scaler["cur_scale"], scaler["cur_iter"], scaler["last_overflow_iter"]) == (128, 3, 1)
    assert source.run_state == RunState(
        samples_seen=18,
        skipped_steps=1,
        global_batch_size=6,
        loss_scaler=scaler,
        optimizer={"lr": LEARNING_RATE, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.1},
        other_groups=[{"lr": LEARNING_RATE / 2, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0}],
    )


def test_another_optimizer_has_no_moments_and_an_unused_one_has_zeros(saves):
    assert {info.encoding for info in open_deepspeed(saves / "zero2_sgd").tensors.values()} == {None}
    pieces = open_deepspeed(saves / "zero2_no_step").read_moments("model/up.bias", 0, 401)
    assert torch.equal(torch.cat([moment for piece in pieces for moment in piece.decode()]), torch.zeros(802))


@pytest.mark.parametrize("case", ["zero1", "zero2", "zero3", "universal3"])
def test_tied_tensors_are_stored_once_and_the_model_loads(saves, case, tmp_path):
    export(saves / case, tmp_path)
    left_out = {"head.weight", "mix_again.weight", "mix_again.bias"}
    assert exported(tmp_path).keys() == OddModel().state_dict().keys() - left_out
    model = OddModel(seed=5)
    load_model(model, tmp_path / "model.safetensors")
    assert torch.equal(model.head.weight, live(saves, case)["weights"]["head.weight"])


def test_a_parameter_that_zero3_did_not_save_is_named(saves, tmp_path):
    assert "no values for up.bias" in refusal(saves / "zero3_ungrouped", tmp_path / "out")
    assert "up.bias" in export(saves / "zero3_ungrouped", tmp_path, "--allow_missing", "--copy_tied")
    assert live(saves, "zero3_ungrouped")["weights"].keys() - exported(tmp_path).keys() == {"up.bias"}


def test_excluded_frozen_parameters_are_reported(saves, tmp_path):
    assert "exclude_frozen_parameters" in export(saves / "zero3_without_frozen", tmp_path, "--copy_tied")
    expected = {
        name: own for name, own in live(saves, "zero3_without_frozen")["weights"].items() if "frozen" not in name
    }
    assert_identical(exported(tmp_path), expected)


@pytest.mark.parametrize("place", ["", "checkpoint-2", "checkpoint-2/global_step2"])
def test_a_transformers_run_becomes_a_model_with_its_tokenizer(saves, place, tmp_path):
    export(saves / "trainer" / place, tmp_path, "--dtype", "bf16", "--max_shard_size", "40KB")
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1 and "lm_head.weight" not in exported(tmp_path)
    assert_identical(
        model.state_dict(), {name: own.bfloat16() for name, own in live(saves, "trainer")["weights"].items()}
    )
    assert AutoTokenizer.from_pretrained(tmp_path).convert_tokens_to_ids("word7") == 7


def test_a_transformers_run_with_lora_becomes_an_adapter(saves, tmp_path):
    assert "needs the base model" in refusal(saves / "trainer_lora", tmp_path / "out", "--lora", "merged")
    export(saves / "trainer_lora", tmp_path)
    model = peft.PeftModel.from_pretrained(tiny_llama(), tmp_path)
    assert_identical(model.state_dict(), live(saves, "trainer_lora")["weights"])


def test_lightnings_prefix_is_stripped(saves, tmp_path):
    export(saves / "lightning", tmp_path, "--strip_prefix", "_forward_module.", "--copy_tied")
    assert exported(tmp_path).keys() == OddModel().state_dict().keys()


@pytest.mark.parametrize("stage", [2, 3])
def test_latest_decides_and_without_it_the_highest_step(saves, stage, tmp_path):
    folder = shutil.copytree(saves / f"zero{stage}", tmp_path / "run")
    (folder / "latest").write_text("global_step2\r\n", encoding="utf-8-sig")
    assert open_deepspeed(folder).step == 2
    (folder / "latest").unlink()
    assert open_deepspeed(folder).step == 10
    assert open_deepspeed(next(folder.glob("global_step2/*_model_states.pt"))).step == 2
    next(folder.glob("global_step10/*_1_mp_rank_00_optim_states.pt")).unlink()
    assert "Passing over" in export(folder, tmp_path / "out", "--copy_tied")
    assert_identical(exported(tmp_path / "out"), live(saves, f"zero{stage}")["weights"])


def test_the_command_needs_no_library_but_torch(saves, tmp_path):
    script = (
        "import sys; from dstrainer.cli import main; assert 'torch' not in sys.modules; assert not main(sys.argv[1:]);"
        "assert not {'deepspeed', 'transformers', 'peft', 'bitsandbytes'} & sys.modules.keys()"
    )
    result = run([sys.executable, "-c", script, "export", saves / "zero3_8bit", tmp_path])
    assert result.returncode == 0, result.stdout
    assert "\r" not in result.stdout and "%|" not in result.stdout
