"""An export has the names, shapes and values that transformers' own `save_pretrained` writes."""

import json
import shutil

import gguf
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from architectures import ARCHITECTURES
from cases import RunLog, train_all, train_here
from dstrainer import UserError
from dstrainer.checkpoint.locate import open_source
from exporting import assert_identical, contents, export, exported, refusal
from probes import load_dump, probe

LAYOUTS = {"zero2": 1, "zero3": 2}
EMA = {"ema.decay": 0.5}
# In memory, their files have other names than their models do.
CONVERTED = ["mixtral", "gpt_neox", "nemotron_h", "gemma3"]


def noisy(model):
    """No two values are alike, as the ones and zeros of a fresh model are."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    return model


def loaded(folder):
    (class_name,) = json.loads((folder / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, class_name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def saved(model, folder):
    model.save_pretrained(folder)
    return exported(folder)


def with_weights_of(run, base, *, ema=False):
    """The base model as transformers loads it, given the values of the run's checkpoint by their names in memory."""
    model, checkpoint = loaded(base), open_source(run)
    state = model.state_dict()
    for key, info in checkpoint.tensors.items():
        state[key.removeprefix("model/")].copy_(checkpoint.read(key, 0, info.numel, ema=ema).view(info.shape))
    return model


def state_dict_file(model, folder):
    """The tensors as they are in memory, beside a config without weights."""
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "state.pt")
    return folder / "state.pt"


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for name, build in ARCHITECTURES.items():
        noisy(build()).save_pretrained(folder / name)
    # As Gemma 3 was published. Only a model that was loaded from such files is saved so again.
    file = folder / "gemma3/model.safetensors"
    published = {
        name.replace("vision_tower.", "vision_tower.vision_model."): tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(published, file, {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def job(language_job):
    return language_job | {"task.val_data": None, "precision": "fp32", "optimizer.lr": 0.01, "max_steps": 1}


@pytest.fixture(scope="module", params=LAYOUTS)
def runs(request, job, bases, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    common = job | EMA | {"deepspeed": request.param, "max_steps": 2}
    cases = [common | {"task.model": bases / name, "output_dir": folder / name} for name in ARCHITECTURES]
    train_all(LAYOUTS[request.param], cases, folder)
    return folder


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_final_models(runs, bases, name, tmp_path):
    run = RunLog(runs / name)
    final = run.weights()
    assert_identical(final, saved(with_weights_of(run.folder, bases / name), tmp_path / "model"))
    assert_identical(run.weights("final-ema"), saved(with_weights_of(run.folder, bases / name, ema=True), tmp_path))
    base = exported(bases / name)
    assert final.keys() == base.keys() and any(not torch.equal(final[each], base[each]) for each in base)
    assert contents(run.folder / "final").keys() == contents(tmp_path / "model").keys()
    assert type(loaded(run.folder / "final")) is type(loaded(bases / name))
    assert "that the export lacks" not in run.text


def test_llama_cpp_knows_every_name_of_a_mixtral(runs):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name in RunLog(runs / "mixtral").weights():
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


def test_trained_loras_merge(job, bases, tmp_path):
    names = ["mixtral", "gemma3"]
    lora = job | {"task.lora.rank": 2, "deepspeed": "zero3", "max_steps": 2}
    train_all(2, [lora | {"task.model": bases / name, "output_dir": tmp_path / name} for name in names], tmp_path)
    for name in names:
        export(tmp_path / name, tmp_path / name / "merged", "--lora", "merged")
        merged = exported(tmp_path / name / "merged")
        model = peft.PeftModel.from_pretrained(loaded(bases / name), tmp_path / name / "final")
        assert_close_to_merged(merged, model, tmp_path / name / "judge")
    expert = "model.layers.0.block_sparse_moe.experts.1.w3.weight"
    assert not torch.allclose(exported(tmp_path / "mixtral/merged")[expert], exported(bases / "mixtral")[expert])


def test_init_from_takes_both_namings(job, bases, tmp_path):
    cases = {}
    for name in CONVERTED:
        model = noisy(loaded(bases / name))
        model.save_pretrained(tmp_path / name / "saved", max_shard_size="30KB")
        cases[name, "saved"] = (model, tmp_path / name / "saved")
    cases[name, "memory"] = (model, state_dict_file(model, tmp_path / name))
    common = job | {"deepspeed": "zero3", "callbacks": [probe("Dump")], "checkpoint.enabled": False}
    options = [
        common | {"task.model": bases / name, "init_from": source, "output_dir": tmp_path / f"{name}-{naming}"}
        for (name, naming), (_, source) in cases.items()
    ]
    train_all(2, options, tmp_path)
    for (name, naming), (model, _) in cases.items():
        masters = load_dump(tmp_path / f"{name}-{naming}", "start", 0)["masters"]
        assert len(masters) > 10
        state = {f"model/{key}": tensor.flatten() for key, tensor in model.state_dict().items()}
        assert_identical(
            {key: master.flatten() for key, master in masters.items()}, {key: state[key] for key in masters}
        )


def test_init_from_names_an_expert_that_is_missing(job, bases, tmp_path):
    weights = exported(bases / "mixtral")
    del weights["model.layers.0.block_sparse_moe.experts.1.w1.weight"]
    del weights["model.layers.1.block_sparse_moe.experts.1.w2.weight"]
    save_file(weights, tmp_path / "partial.safetensors")
    options = {"task.model": bases / "mixtral", "init_from": tmp_path / "partial.safetensors"}
    with pytest.raises(UserError, match=r"(?s)1 missing: \S*0.mlp.experts.gate_up_proj.*1 misshapen: \S*1.mlp.experts"):
        train_here(job | options | {"output_dir": tmp_path / "run"})
