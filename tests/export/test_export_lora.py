"""An exported adapter, or a merged model, gives the logits of the peft model that it was made from."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

from exporting import assert_identical, contents, export, exported, refusal
from tiny_models import VOCABULARY, tiny_llama

# What peft says about the unusual adapters that are made here on purpose.
pytestmark = pytest.mark.filterwarnings(
    "ignore:fan_in_fan_out is set to False:UserWarning",
    "ignore:Setting `save_embedding_layers` to `True`:UserWarning",
    "ignore:Found unexpected adapter keys.*trainable_tokens_delta:UserWarning",
)

TOKENS = torch.arange(12).view(2, 6)
ATTENTION = ["q_proj", "v_proj"]


def tiny_gpt2():
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, n_embd=16, n_layer=1, n_head=2, n_positions=8))


MERGEABLE = {
    "plain": (tiny_llama, {"target_modules": "all-linear"}),
    "trained head": (tiny_llama, {"target_modules": ATTENTION, "modules_to_save": ["lm_head"]}),
    "adapted head": (tiny_llama, {"target_modules": ["lm_head"]}),
    "adapted embedding": (tiny_llama, {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied copies": (
        tiny_llama,
        {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "patterns": (
        tiny_llama,
        {
            "target_modules": ATTENTION,
            "use_rslora": True,
            "rank_pattern": {"v_proj": 5},
            "alpha_pattern": {r"1\.self_attn\.q_proj": 2},
        },
    ),
    "transposed with biases": (tiny_gpt2, {"target_modules": ["attn.c_proj"], "bias": "all"}),
}
VARIANTS = {
    "use_dora": (tiny_llama, {"target_modules": ATTENTION, "use_dora": True}),
    "lora_bias": (tiny_gpt2, {"target_modules": ["c_attn"], "lora_bias": True}),
    "trainable_token_indices": (tiny_llama, {"target_modules": ATTENTION, "trainable_token_indices": [1, 3]}),
}


def trained(base, folder, **settings):
    """A peft model whose trainable tensors have all moved, and its state dict in a file beside the configs."""
    model = peft.get_peft_model(base, peft.LoraConfig(r=3, lora_alpha=7, **settings)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.peft_config["default"].save_pretrained(folder)
    if hasattr(base, "config"):
        base.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "state.pt")
    return model, folder / "state.pt"


def assert_same_logits(loaded, model):
    torch.testing.assert_close(loaded.eval()(TOKENS).logits, model(TOKENS).logits, rtol=0, atol=2e-5)


@pytest.mark.parametrize("case", [*MERGEABLE, *VARIANTS])
def test_adapter(case, tmp_path):
    make_base, settings = (MERGEABLE | VARIANTS)[case]
    model, state = trained(make_base(), tmp_path, **settings)
    export(state, tmp_path / "out", "--config_from", tmp_path, "--max_shard_size", "100")
    assert sorted(contents(tmp_path / "out")) == ["adapter_config.json", "adapter_model.safetensors"]
    tensors = exported(tmp_path / "out")
    # peft leaves this tied copy out, and passes over it when it loads.
    tensors.pop("base_model.model.lm_head.token_adapter.trainable_tokens_delta", None)
    assert_identical(tensors, peft.get_peft_model_state_dict(model, save_embedding_layers=False))
    assert_same_logits(peft.PeftModel.from_pretrained(make_base(), tmp_path / "out"), model)


@pytest.mark.parametrize("case", [*MERGEABLE, *VARIANTS])
def test_an_adapter_saved_by_peft_is_read_under_its_names_in_memory(case, tmp_path):
    make_base, settings = (MERGEABLE | VARIANTS)[case]
    model, _ = trained(make_base(), tmp_path, **settings)
    model.save_pretrained(tmp_path / "saved")
    export(tmp_path / "saved", tmp_path / "raw", "--lora", "raw")
    raw = exported(tmp_path / "raw")
    assert_identical(raw, {name: model.state_dict()[name] for name in raw})
    export(tmp_path / "saved", tmp_path / "again")
    assert_identical(exported(tmp_path / "again"), exported(tmp_path / "saved"))


@pytest.mark.parametrize("case", MERGEABLE)
def test_merged(case, tmp_path, monkeypatch):
    monkeypatch.setattr("dstrainer.export.to_safetensors.CHUNK_ELEMENTS", 500)
    make_base, settings = MERGEABLE[case]
    model, state = trained(make_base(), tmp_path, **settings)
    export(state, tmp_path / "out", "--config_from", tmp_path, "--lora", "merged")
    merged, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert merged.config.tie_word_embeddings == (case not in ("trained head", "adapted head", "adapted embedding"))
    assert_same_logits(merged, model)


def test_merged_convolution(tmp_path):
    def make_base():
        return torch.nn.Sequential(torch.nn.Conv2d(2, 4, 3))

    model, state = trained(make_base(), tmp_path, target_modules=["0"])
    export(state, tmp_path / "out", "--lora", "merged", "--lora_alpha", "7")
    merged, image = make_base(), torch.randn(2, 5, 5)
    merged.load_state_dict(exported(tmp_path / "out"))
    torch.testing.assert_close(merged(image), model(image))


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_are_not_merged(variant, tmp_path):
    make_base, settings = VARIANTS[variant]
    _, state = trained(make_base(), tmp_path, **settings)
    assert variant in refusal(state, tmp_path / "out", "--config_from", tmp_path, "--lora", "merged")
    assert "cannot be merged exactly" in refusal(state, tmp_path / "out", "--lora_alpha", "7", "--lora", "merged")


def test_without_a_config_alpha_is_needed_and_the_rest_inferred(tmp_path):
    settings = {"target_modules": ATTENTION, "modules_to_save": ["lm_head"], "rank_pattern": {"v_proj": 5}}
    model, state = trained(tiny_llama(), tmp_path, **settings)
    assert "--lora_alpha" in refusal(state, tmp_path / "out")
    assert "contradicts" in refusal(state, tmp_path / "out", "--lora_alpha", "8", "--config_from", tmp_path)
    export(state, tmp_path / "out", "--lora_alpha", "7")
    assert_same_logits(peft.PeftModel.from_pretrained(tiny_llama(), tmp_path / "out"), model)


def test_several_adapters_keep_their_raw_names(tmp_path):
    model, state = trained(tiny_llama(), tmp_path, target_modules=ATTENTION)
    model.add_adapter("second", peft.LoraConfig(target_modules=ATTENTION))
    torch.save(model.state_dict(), state)
    assert "default, second" in refusal(state, tmp_path / "out", "--config_from", tmp_path)
    export(state, tmp_path / "out", "--lora", "raw", "--copy_tied")
    assert_identical(exported(tmp_path / "out"), model.state_dict())


def test_an_adapter_replaces_a_merged_model_but_not_its_own_base(tmp_path):
    tiny_llama().save_pretrained(tmp_path / "base")
    _, state = trained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path, target_modules=ATTENTION)
    options = ("--config_from", tmp_path, "--force")
    assert "which it is made from" in refusal(state, tmp_path / "base", *options)
    export(state, tmp_path / "out", *options, "--lora", "merged")
    export(state, tmp_path / "out", *options)
    assert sorted(contents(tmp_path / "out")) == ["adapter_config.json", "adapter_model.safetensors"]
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(tmp_path / "base")
