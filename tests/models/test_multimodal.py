"""Models with a vision tower, trained on text."""

import json
import logging

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

from architectures import MULTIMODAL_ARCHITECTURES
from cases import RunLog, train_all
from dstrainer import UserError
from dstrainer.models import chunked_loss
from dstrainer.models.causal_lm import PretrainedLM
from dstrainer.models.lora import with_lora
from dstrainer.models.lora_options import Lora
from dstrainer.models.sharded_loading import plain_context
from reference import mean_token_loss, plain_loop
from tiny_models import VOCABULARY, tiny_llama, token_rows

LAYOUTS = ["zero2", "zero3"]
load_whole = transformers.AutoModelForImageTextToText.from_pretrained


def is_text(name):
    return "language_model" in name or "lm_head" in name


def tiny_llama4():
    text = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 1, "num_local_experts": 2, "head_dim": 8}
    text |= {"intermediate_size": 12, "intermediate_size_mlp": 12, "num_attention_heads": 2, "num_key_value_heads": 2}
    vision = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    vision |= {"vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8}
    torch.manual_seed(0)
    config = transformers.Llama4Config(text_config=text, vision_config=vision)
    return transformers.Llama4ForConditionalGeneration(config)


BUILDERS = MULTIMODAL_ARCHITECTURES | {"llama4": tiny_llama4}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("multimodal")
    for name, build in BUILDERS.items():
        build().save_pretrained(folder / name)
    weights = load_file(folder / "qwen3_5" / "model.safetensors")
    save_file(weights | {"mtp.fc.weight": torch.ones(2, 2)}, folder / "qwen3_5" / "model.safetensors")
    return folder


def load(folder, **options):
    return PretrainedLM(str(folder), None, False, **options).load_model(plain_context())


@pytest.fixture(scope="module")
def runs(language_job, sources):
    options = language_job | {"max_steps": 1, "global_batch_size": 20, "micro_batch_size": 10, "precision": "fp32"}
    options |= {"optimizer.name": "adamw", "optimizer.lr": 0.003, "optimizer.weight_decay": 0.5}
    options |= {"schedule.name": "constant", "schedule.warmup_steps": 0, "gradient_checkpointing": True}
    cases = []
    for name in BUILDERS:
        for layout in LAYOUTS:
            own = {"task.model": sources / name, "deepspeed": layout, "output_dir": sources / f"{name}-{layout}"}
            cases.append(options | own)
    train_all(2, cases, sources)
    return sources


@pytest.mark.parametrize("name", BUILDERS)
def test_the_text_model_trains_as_in_plain_torch_and_the_tower_is_kept(runs, name):
    model = load_whole(runs / name).train()
    optimizer = torch.optim.AdamW(model.parameters())
    expected = plain_loop(model, optimizer, lambda _: mean_token_loss(model, token_rows(20)), 1, 20)
    start = expected.weights[0]
    for layout in LAYOUTS:
        run = RunLog(runs / f"{name}-{layout}")
        assert run.column("loss")[0] == pytest.approx(expected.losses[0], abs=1e-5)
        assert run.column("grad_norm")[0] == pytest.approx(expected.norms[0], rel=1e-4)
        final, report = load_whole(run.folder / "final", output_loading_info=True)
        assert not any(report.values())
        assert final.config.model_type == name
        changed = [key for key, value in final.named_parameters() if not torch.equal(value, start[key])]
        assert changed == list(filter(is_text, start))
        assert ("no place for" in run.text) == ("mtp.fc.weight" in run.text) == (name == "qwen3_5")


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("logits_at_once", [900, 1 << 24])
def test_the_chunked_loss_and_its_count_of_right_predictions(sources, monkeypatch, caplog, name, logits_at_once):
    monkeypatch.setattr(chunked_loss, "LOGITS_AT_ONCE", logits_at_once)
    chunked_loss._warn_of_full_logits.cache_clear()
    model = load(sources / name)
    ids = torch.arange(90).view(3, 30)
    logits = model(input_ids=ids).logits.flatten(0, 1)
    # A third each are right, wrong and ignored.
    targets = logits.argmax(1)
    targets[1::3] = logits.argmin(1)[1::3]
    targets[2::3] = -100
    total, correct, _ = chunked_loss.summed_loss_and_correct(model, targets, input_ids=ids, use_cache=False)
    torch.testing.assert_close(total, torch.nn.functional.cross_entropy(logits, targets, reduction="sum"))
    assert correct == 30
    assert "full logits" not in caplog.text


@pytest.mark.parametrize("options", [{}, {"target_modules": ["q_proj"], "modules_to_save": ["norm"]}])
@pytest.mark.parametrize("name", MULTIMODAL_ARCHITECTURES)
def test_a_lora_leaves_the_tower_alone(sources, name, options):
    model = with_lora(load(sources / name), Lora(rank=2, **options), 0)
    names = [key for key, parameter in model.named_parameters() if parameter.requires_grad or "lora_" in key]
    assert names
    assert all(map(is_text, names))


def test_a_lora_target_within_the_tower_is_refused(sources):
    with pytest.raises(UserError, match="no module named 'fc1' to train"):
        with_lora(load(sources / "gemma3"), Lora(rank=2, target_modules=["q_proj", "fc1"]), 0)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_text_only_gives_the_causal_class_with_nothing_frozen(sources, name):
    import peft

    model = load(sources / name, text_only=True)
    expected = transformers.AutoModelForCausalLM.from_pretrained(sources / name)
    assert type(model) is type(expected)
    assert all(parameter.requires_grad for parameter in model.parameters())
    expected = peft.get_peft_model(expected, peft.LoraConfig(target_modules="all-linear"))
    assert with_lora(model, Lora(rank=2), 0).state_dict().keys() == expected.state_dict().keys()


def test_a_source_without_its_tower_loads_as_a_text_model(tmp_path, caplog):
    BUILDERS["qwen3_5"]().save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    save_file({name: value for name, value in weights.items() if is_text(name)}, tmp_path / "model.safetensors")
    with caplog.at_level(logging.WARNING):
        assert type(load(tmp_path)) is transformers.Qwen3_5ForCausalLM
    assert "only its text model" in caplog.text


@pytest.mark.parametrize("name", BUILDERS)
def test_the_model_without_weights_is_the_loaded_one(sources, name):
    def describe(model):
        trained = {key: parameter.requires_grad for key, parameter in model.named_parameters()}
        return type(model), model.config.get_text_config()._attn_implementation, trained

    pretrained = PretrainedLM(str(sources / name), None, False, attention="eager")
    with torch.device("meta"):
        empty = pretrained.build_without_weights(torch.float32)
    assert describe(empty) == describe(pretrained.load_model(plain_context()))
    assert describe(empty)[1] == "eager"


@pytest.mark.parametrize(
    ("attention", "message"),
    [
        ("sdap", "--task.attention sdap cannot be used"),
        ("flash_attention_2", "--task.attention flash_attention_2 cannot be used"),
        ("paged|eager", "--task.attention 'paged.eager' cannot train"),
        ("kernels-community/flash-attn2", "USE_HUB_KERNELS=YES"),
    ],
)
def test_an_attention_that_cannot_be_had_is_refused(language_job, attention, message):
    folder = str(language_job["task.model"])
    with pytest.raises(UserError, match=message):
        PretrainedLM(folder, None, False, attention=attention).load_model(plain_context(dtype=torch.bfloat16))
    with pytest.raises(UserError, match=message):
        PretrainedLM(folder, None, False, attention=attention).build_without_weights(torch.float32)


@pytest.mark.parametrize(("attention", "message"), [("flex_attention", "on a CPU"), ("flash_attention_2", "16 bits")])
def test_an_attention_that_would_fail_in_the_first_step_is_refused(language_job, attention, message):
    with pytest.raises(UserError, match=message):
        load(language_job["task.model"], attention=attention)


def test_the_processors_files_are_kept_unless_they_would_hide_a_change(tmp_path):
    source = tmp_path / "source"
    tiny_llama().save_pretrained(source)
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
    copied = ["processor_config.json", "preprocessor_config.json", "tokenizer.model", "chat_template.json"]
    for name in copied:
        (source / name).write_text(json.dumps({"file": name}))
    pretrained = PretrainedLM(str(source), None, False)

    def saved(folder):
        folder.mkdir()
        pretrained.save_preprocessors(folder)
        return [name for name in copied if (folder / name).is_file() and name in (folder / name).read_text()]

    assert saved(tmp_path / "same") == copied
    pretrained.tokenizer.add_tokens(["<answer>"])
    assert saved(tmp_path / "changed") == copied[:-1]
    assert json.loads((tmp_path / "changed" / "added_tokens.json").read_text()) == {"<answer>": 2}


def test_the_stop_tokens_are_those_of_both_configs(tmp_path):
    model = tiny_llama(eos_token_id=2)
    model.generation_config.eos_token_id = [5, 2, 7]
    model.save_pretrained(tmp_path)
    assert PretrainedLM(str(tmp_path), None, False).stop_token_ids == [5, 2, 7]
    (tmp_path / "generation_config.json").unlink()
    assert PretrainedLM(str(tmp_path), None, False).stop_token_ids == [2]
