"""An export has the names, shapes and values that transformers' own `save_pretrained` writes."""

import json
import shutil

import gguf
import peft
import pytest
import torch
from safetensors.torch import save_file

from architectures import ARCHITECTURES
from cases import RunLog, train_all, train_here
from dstrainer import UserError
from dstrainer.checkpoint.locate import open_source
from exporting import assert_identical, contents, export, exported, refusal
from probes import load_dump, probe
from saved_models import loaded, noisy, save_bases, saved, with_weights_of

# Their files have other names than their models do.
CONVERTED = ["mixtral", "gpt_neox", "nemotron_h", "gemma3"]
ADAPTED = ["mixtral", "gemma3"]
EMA = {"ema.decay": 0.5}
# benchmarks/export_architectures.py runs every architecture on both stages.
RUNS = [*(f"{name}-zero2" for name in ARCHITECTURES), *(f"{name}-zero3" for name in CONVERTED)]


def state_dict_file(model, folder):
    """The tensors as they are in memory, beside a config without weights."""
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "state.pt")
    return folder / "state.pt"


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return save_bases(tmp_path_factory.mktemp("bases"))


@pytest.fixture(scope="module")
def job(language_job):
    return language_job | {"task.val_data": None, "precision": "fp32", "optimizer.lr": 0.01, "max_steps": 1}


@pytest.fixture(scope="module")
def runs(job, bases, tmp_path_factory):
    """The cases on two ranks share one launch."""
    folder = tmp_path_factory.mktemp("runs")
    sharded = job | {"deepspeed": "zero3", "max_steps": 2}
    cases = {}
    for name in CONVERTED:
        noisy(loaded(bases / name)).save_pretrained(folder / f"{name}-donor", max_shard_size="30KB")
        start = {"init_from": folder / f"{name}-donor", "callbacks": [probe("Dump")]}
        cases[f"{name}-zero3"] = sharded | EMA | start | {"task.model": bases / name}
    for name in ADAPTED:
        cases[f"{name}-lora"] = sharded | {"task.model": bases / name, "task.lora.rank": 2}
    train_all(2, [case | {"output_dir": folder / name} for name, case in cases.items()], folder)
    for name in ARCHITECTURES:
        plain = {"task.model": bases / name, "deepspeed": "zero2", "output_dir": folder / f"{name}-zero2"}
        train_here(job | plain)
    return folder


@pytest.mark.parametrize("case", RUNS)
def test_final_models(runs, bases, case, tmp_path):
    run, name = RunLog(runs / case), case.partition("-")[0]
    final = run.weights()
    assert_identical(final, saved(with_weights_of(run.folder, bases / name), tmp_path / "model"))
    base = exported(bases / name)
    assert final.keys() == base.keys() and any(not torch.equal(final[each], base[each]) for each in base)
    assert contents(run.folder / "final").keys() == contents(tmp_path / "model").keys()
    assert type(loaded(run.folder / "final")) is type(loaded(bases / name))
    assert "that the export lacks" not in run.text


@pytest.mark.parametrize("name", CONVERTED)
def test_final_ema_models(runs, bases, name, tmp_path):
    run = RunLog(runs / f"{name}-zero3")
    assert_identical(run.weights("final-ema"), saved(with_weights_of(run.folder, bases / name, ema=True), tmp_path))


def test_llama_cpp_knows_every_name_of_a_mixtral(runs):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name in RunLog(runs / "mixtral-zero3").weights():
        # Its converter stacks the experts under this name before it looks that up.
        before, _, after = name.partition(".block_sparse_moe.experts.")
        stacked = f"{before.removeprefix('model.')}.feed_forward.experts.{after.partition('.')[2]}"
        assert names.get_name(stacked if after else name, try_suffixes=[".weight"]), name


def test_config_from_gives_the_names_of_its_files(bases, tmp_path):
    state = state_dict_file(loaded(bases / "gemma3"), tmp_path)
    export(state, tmp_path / "published", "--config_from", bases / "gemma3", "--max_shard_size", "20KB")
    assert_identical(exported(tmp_path / "published"), exported(bases / "gemma3"))
    export(state, tmp_path / "default")
    fresh = ARCHITECTURES["gemma3"]()
    fresh.load_state_dict(torch.load(state))
    assert_identical(exported(tmp_path / "default"), saved(fresh, tmp_path / "judge"))


@pytest.mark.parametrize("name", CONVERTED)
def test_a_saved_model_stays_as_it_is(bases, name, tmp_path):
    assert "WARNING" not in export(bases / name, tmp_path / "folder").upper()
    assert_identical(exported(tmp_path / "folder"), exported(bases / name))
    shutil.copy(bases / name / "config.json", tmp_path)
    torch.save(exported(bases / name), tmp_path / "saved.pt")
    export(tmp_path / "saved.pt", tmp_path / "file")
    assert_identical(exported(tmp_path / "file"), exported(bases / name))


def test_experts_that_were_published_fused_stay_fused(tmp_path):
    model = ARCHITECTURES["qwen3_moe"]()
    model.save_pretrained(tmp_path / "base", save_original_format=False)
    export(state_dict_file(model, tmp_path), tmp_path / "out", "--config_from", tmp_path / "base")
    assert_identical(exported(tmp_path / "out"), saved(loaded(tmp_path / "base"), tmp_path / "judge"))
    assert "model.layers.0.mlp.experts.gate_up_proj" in exported(tmp_path / "out")


def test_a_tie_is_noted_under_the_saved_names(tmp_path):
    model = ARCHITECTURES["gpt_neox"](tie_word_embeddings=True)
    export(state_dict_file(model, tmp_path), tmp_path / "out")
    assert_identical(exported(tmp_path / "out"), saved(model, tmp_path / "judge"))
    assert open_source(tmp_path / "out").tensors["model/gpt_neox.embed_in.weight"].aliases == (
        "model/embed_out.weight",
    )


def test_raw_keeps_the_names_in_memory(tmp_path):
    model = ARCHITECTURES["mixtral"]()
    export(state_dict_file(model, tmp_path), tmp_path / "out", "--lora", "raw")
    assert_identical(exported(tmp_path / "out"), model.state_dict())


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"num_hidden_layers": 3}, "has 9 tensors that the export lacks or has in another shape: model.layers.2."),
        ({"vocab_size": 90}, "has 2 tensors that the export lacks or has in another shape: model.embed_tokens"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is over 2000"),
        ({"hidden_size": "wide"}, "transformers cannot build a model from the config.json"),
    ],
)
def test_a_config_that_does_not_fit_is_named(changes, warning, tmp_path):
    state = state_dict_file(ARCHITECTURES["mixtral"](), tmp_path)
    edit_config(tmp_path, **changes)
    assert warning in export(state, tmp_path / "out")


@pytest.mark.parametrize("class_name", ["MixtralForCausalLM", "MineForCausalLM"])
def test_the_code_that_comes_with_a_model_is_not_run(class_name, tmp_path):
    model = ARCHITECTURES["mixtral"]()
    state = state_dict_file(model, tmp_path)
    (tmp_path / "modeling_mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "modeling_mine.Config", "AutoModelForCausalLM": "modeling_mine.Model"}
    edit_config(tmp_path, auto_map=classes, architectures=[class_name])
    export(state, tmp_path / "out")
    expected = saved(model, tmp_path / "judge") if class_name == type(model).__name__ else model.state_dict()
    assert_identical(exported(tmp_path / "out"), expected)
    assert not (tmp_path / "ran").exists()


EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}
# Square matrices do not show which way round they lie, and equal shapes not which wrapper is whose.
FUSED = {
    "all linear": ("mixtral", {}, {"target_modules": "all-linear"}),
    "square": ("qwen3_moe", {"moe_intermediate_size": 32}, EXPERTS | {"use_rslora": True}),
    "transposed": ("gpt_oss", {"intermediate_size": 32}, EXPERTS | {"alpha_pattern": {"experts.down_proj": 2}}),
    "one of two": ("mixtral", {}, {"target_modules": [], "target_parameters": ["down_proj", "gate.weight"]}),
    "equal shapes": (
        "nemotron_h",
        {"moe_intermediate_size": 32},
        {"target_modules": [], "target_parameters": ["experts.down_proj", "experts.up_proj"]},
    ),
}


def assert_close_to_merged(actual, model, folder):
    torch.testing.assert_close(actual, saved(model.merge_and_unload(), folder), rtol=0, atol=1e-6)


@pytest.mark.parametrize("case", FUSED)
def test_a_lora_on_fused_experts(case, tmp_path, monkeypatch):
    monkeypatch.setattr("dstrainer.export.to_safetensors.CHUNK_ELEMENTS", 500)
    name, sizes, settings = FUSED[case]
    config = peft.LoraConfig(r=3, lora_alpha=7, init_lora_weights=False, **settings)
    model = peft.get_peft_model(ARCHITECTURES[name](**sizes), config)
    assert model.peft_config["default"].target_parameters
    # A forward pass reorders the adapted parameters.
    model(torch.arange(3, 9)[None])
    torch.save(model.state_dict(), tmp_path / "state.pt")
    assert "adapter_config.json" in refusal(tmp_path / "state.pt", tmp_path / "out", "--lora_alpha", "7")
    model.peft_config["default"].save_pretrained(tmp_path)
    export(tmp_path / "state.pt", tmp_path / "adapter", "--config_from", tmp_path)
    assert_identical(exported(tmp_path / "adapter"), peft.get_peft_model_state_dict(model, save_embedding_layers=False))
    merge = ("--lora", "merged", "--config_from", tmp_path)
    assert "needs the config.json" in refusal(tmp_path / "state.pt", tmp_path / "out", *merge)
    model.config.save_pretrained(tmp_path)
    export(tmp_path / "state.pt", tmp_path / "out", *merge)
    assert_close_to_merged(exported(tmp_path / "out"), model, tmp_path / "judge")


@pytest.mark.parametrize("name", ADAPTED)
def test_a_trained_lora_merges_from_its_run_and_from_its_adapter(runs, bases, name, tmp_path):
    run = runs / f"{name}-lora"
    export(run, tmp_path / "merged", "--lora", "merged")
    merged, base = exported(tmp_path / "merged"), exported(bases / name)
    model = peft.PeftModel.from_pretrained(loaded(bases / name), run / "final")
    assert_close_to_merged(merged, model, tmp_path / "judge")
    changed = [each for each in base if not torch.allclose(merged[each], base[each])]
    assert any(each.endswith(("experts.1.w3.weight", "mlp.up_proj.weight")) for each in changed)
    export(run / "final", tmp_path / "from-adapter", "--lora", "merged", "--base_model", bases / name)
    assert_identical(loaded(tmp_path / "from-adapter").state_dict(), loaded(tmp_path / "merged").state_dict())


def test_a_qlora_merges_into_its_unquantized_base(job, bases, tmp_path):
    base, run, out = bases / "gpt_neox", tmp_path / "run", tmp_path / "out"
    lora = {"task.lora.rank": 2, "task.lora.target_modules": ["query_key_value"], "task.quantize": "nf4"}
    train_here(job | lora | {"task.model": base, "deepspeed": "zero2", "max_steps": 2, "output_dir": run})
    assert "Pass --base_model" in refusal(run, out, "--lora", "merged")
    assert "--lora merged only" in refusal(run, out, "--base_model", base)
    merge = ("--lora", "merged", "--base_model")
    assert "not a folder with a model" in refusal(run, out, *merge, run)
    assert "which it is made from" in refusal(run, base, "--force", *merge, base)
    ARCHITECTURES["gpt_neox"](seed=1).save_pretrained(tmp_path / "other")
    assert "has other values" in refusal(run, out, *merge, tmp_path / "other")
    export(run, out, *merge, base)
    assert "quantization_config" not in json.loads((out / "config.json").read_text())
    model = peft.PeftModel.from_pretrained(loaded(base), run / "final")
    assert_close_to_merged(exported(out), model, tmp_path / "judge")


@pytest.mark.parametrize("tied", [True, False])
def test_a_merge_with_more_tokens_than_the_base_has(tied, tmp_path):
    ARCHITECTURES["qwen3_moe"](tie_word_embeddings=tied).save_pretrained(tmp_path / "base")
    grown = loaded(tmp_path / "base")
    grown.resize_token_embeddings(128, mean_resizing=False)
    saved_whole = {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": tied}
    model = noisy(peft.get_peft_model(grown, peft.LoraConfig(target_modules="all-linear", **saved_whole)))
    model.peft_config["default"].save_pretrained(tmp_path)
    grown.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    export(tmp_path / "state.pt", tmp_path / "out", "--lora", "merged", "--config_from", tmp_path)
    config = loaded(tmp_path / "out").config
    assert (config.vocab_size, config.tie_word_embeddings) == (128, tied)
    export(tmp_path / "state.pt", tmp_path / "adapter", "--config_from", tmp_path)
    options = ("--lora", "merged", "--base_model", tmp_path / "base")
    assert "Export the run's checkpoint" in refusal(tmp_path / "adapter", tmp_path / "refused", *options)
    assert_close_to_merged(exported(tmp_path / "out"), model, tmp_path / "judge")


def assert_started_from(run, model):
    masters = load_dump(run, "start", 0)["masters"]
    state = model.state_dict()
    assert len(masters) > 10
    for key, master in masters.items():
        assert torch.equal(master.flatten(), state[key.removeprefix("model/")].flatten()), key


@pytest.mark.parametrize("name", CONVERTED)
def test_init_from_takes_the_saved_naming(runs, name):
    assert_started_from(runs / f"{name}-zero3", loaded(runs / f"{name}-donor"))


def test_init_from_takes_the_naming_in_memory(job, bases, tmp_path):
    model = ARCHITECTURES["mixtral"](seed=1)
    options = {"task.model": bases / "mixtral", "init_from": state_dict_file(model, tmp_path)}
    train_here(job | options | {"callbacks": [probe("Dump")], "output_dir": tmp_path / "run"})
    assert_started_from(tmp_path / "run", model)


def test_init_from_names_an_expert_that_is_missing(job, bases, tmp_path):
    weights = exported(bases / "mixtral")
    del weights["model.layers.0.block_sparse_moe.experts.1.w1.weight"]
    del weights["model.layers.1.block_sparse_moe.experts.1.w2.weight"]
    save_file(weights, tmp_path / "partial.safetensors")
    options = {"task.model": bases / "mixtral", "init_from": tmp_path / "partial.safetensors"}
    with pytest.raises(UserError, match=r"(?s)1 missing: \S*0.mlp.experts.gate_up_proj.*1 misshapen: \S*1.mlp.experts"):
        train_here(job | options | {"output_dir": tmp_path / "run"})
