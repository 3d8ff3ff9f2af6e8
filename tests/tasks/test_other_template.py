"""--task.chat_template: the export has the template, its tokens, and an embedding that fits them."""

import copy
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from cases import RunLog, assert_same_bits, train_all
from chat_judge import PUBLISHED
from dstrainer import UserError
from dstrainer.checkpoint.formats.peft_names import in_memory_name
from dstrainer.cli import main
from dstrainer.models import chunked_loss
from dstrainer.models.chat_template import adopt_template
from dstrainer.models.lora_options import Lora
from dstrainer.models.sharded_loading import plain_context
from dstrainer.tasks import CausalLM
from text_loading import smollm_tokenizer, spacing_tokenizer, write_jsonl
from tiny_models import tiny_llama

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUESTION = {"role": "user", "content": "hello"}
CHAT = [QUESTION, {"role": "assistant", "content": "yes"}]
VARIANTS = {"tied": {"tie_word_embeddings": True}, "untied": {"tie_word_embeddings": False}}
# At the other runs' rate its loss spikes.
TIED_LORA = {"task.lora.rank": 4, "optimizer.lr": 0.01, "max_steps": 24, "schedule.name": "cosine"}
RUNS = {
    "zero2": ("tied", {"deepspeed": "zero2"}),
    "zero3": ("tied", {"deepspeed": "zero3_offload"}),
    "untied": ("untied", {"deepspeed": "zero3"}),
    "lora-tied": ("tied", {"deepspeed": "zero3", **TIED_LORA}),
    "lora-tied-zero2": ("tied", {"deepspeed": "zero2", **TIED_LORA}),
    "lora-untied": ("untied", {"deepspeed": "zero2", "task.lora.rank": 4}),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other-template")
    for name, settings in VARIANTS.items():
        tiny_llama(vocab_size=len(spacing_tokenizer()), **settings).save_pretrained(folder / name)
        spacing_tokenizer().save_pretrained(folder / name)
    (folder / "chatml.jinja").write_text(CHATML)
    options = {"task.data": write_jsonl(folder, *[{"messages": CHAT}] * 4), "task.seq_len": 32}
    options |= {"task.chat_template": folder / "chatml.jinja", "precision": "fp32", "optimizer.name": "adamw"}
    options |= {"max_steps": 12, "global_batch_size": 2, "optimizer.lr": 0.02}
    cases = []
    for name, (model, own) in RUNS.items():
        cases.append(options | own | {"task.model": folder / model, "output_dir": folder / f"{name}-run"})
    cases.insert(1, cases[1] | {"stop_at_step": 5})
    train_all(2, cases, folder)
    return folder


@pytest.mark.parametrize("name", RUNS)
def test_the_export_answers_in_the_new_format_and_stops(runs, name):
    export = runs / f"{name}-run" / "final"
    if name.startswith("lora"):
        export = runs / f"{name}-merged"
        assert main(["export", str(runs / f"{name}-run"), str(export), "--lora=merged"]) == 0
    tokenizer = AutoTokenizer.from_pretrained(export)
    model, report = AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)
    assert not any(report.values())
    assert tokenizer.chat_template == CHATML
    assert tokenizer.tokenize("<|im_end|>") == [tokenizer.eos_token]
    assert len(spacing_tokenizer()) + 2 == len(tokenizer) <= model.get_input_embeddings().num_embeddings
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (RUNS[name][0] == "tied")
    prompt = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=10)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "yes<|im_end|>"


@pytest.mark.parametrize("names", [("zero2", "zero3"), ("lora-tied-zero2", "lora-tied")])
def test_the_new_rows_start_alike_under_both_stages(runs, names):
    losses = [RunLog(runs / f"{name}-run").column("loss") for name in names]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


@pytest.mark.parametrize("named", [[], ["embed_tokens", "lm_head"]])
def test_the_trained_embedding_and_head_stay_tied_unless_the_user_names_them(runs, named):
    options = {"chat_template": str(runs / "chatml.jinja"), "lora": Lora(rank=4, modules_to_save=named)}
    model = CausalLM(str(runs / "tied"), "unread.jsonl", **options).build_networks(plain_context())["model"]
    assert (model.get_output_embeddings().weight is model.get_input_embeddings().weight) == (not named)


def test_the_loss_of_a_tied_copy_is_computed_in_chunks(runs, monkeypatch):
    options = {"chat_template": str(runs / "chatml.jinja"), "lora": Lora(rank=4)}
    model = CausalLM(str(runs / "tied"), "unread.jsonl", **options).build_networks(plain_context())["model"]
    # More than the hidden states of four tokens, and fewer than their logits.
    monkeypatch.setattr(chunked_loss, "LOGITS_AT_ONCE", 400)
    ids = torch.tensor([[3, 4, 5, 6]])
    total, *_ = chunked_loss.summed_loss_and_correct(model, ids, input_ids=ids)
    assert "SlicedLoss" in total.grad_fn.name()


def test_the_head_of_a_tied_gpt2_adapter_is_read_as_a_trained_copy():
    config = {"ensure_weight_tying": True, "modules_to_save": ["transformer.wte"]}
    assert in_memory_name("lm_head.weight", config) == "lm_head.modules_to_save.default.weight"


def test_another_models_template_brings_the_tokens_that_it_uses(tmp_path):
    source = copy.deepcopy(smollm_tokenizer())
    source.add_tokens(["<|call|>"], special_tokens=True)
    source.save_pretrained(tmp_path)
    GenerationConfig(eos_token_id=[source.eos_token_id, len(source) - 1]).save_pretrained(tmp_path)
    tokenizer = copy.deepcopy(spacing_tokenizer())
    adoption = adopt_template(tokenizer, str(tmp_path))
    assert sorted(adoption.new_tokens) == ["<|call|>", "<|im_end|>", "<|im_start|>"]
    assert tokenizer.convert_ids_to_tokens(adoption.stop_ids) == ["<|im_end|>", "<|call|>"]
    assert tokenizer.apply_chat_template(CHAT, tokenize=False) == source.apply_chat_template(CHAT, tokenize=False)
    old_ids = [spacing_tokenizer().encode("hello world"), tokenizer.encode("hello world")]
    assert_same_bits(*map(torch.tensor, old_ids))


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("gemma4", {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", '<|"|>'}),
        ("deepseek_r1_distill", {"<think>", "</think>"}),
    ],
)
def test_a_file_brings_the_tokens_of_reasoning_and_tools(name, tokens):
    adoption = adopt_template(copy.deepcopy(spacing_tokenizer()), str(PUBLISHED / f"{name}.jinja"))
    assert tokens <= set(adoption.new_tokens)


def test_another_trainers_name_for_a_template_is_refused_without_asking_the_hub():
    with pytest.raises(UserError, match=r"chatml does not exist\. Give a Jinja file"):
        adopt_template(copy.deepcopy(spacing_tokenizer()), "chatml")


def test_a_template_in_json_that_needs_no_new_token(tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    tokenizer = copy.deepcopy(spacing_tokenizer())
    adoption = adopt_template(tokenizer, str(tmp_path / "chat_template.json"))
    assert (adoption.new_tokens, adoption.stop_ids) == ([], [tokenizer.eos_token_id])
    assert (tokenizer.chat_template, tokenizer.eos_token) == (template, "</s>")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("absent.jinja", None, "does not exist"),
        ("broken.jinja", "{% for %}", "cannot render"),
        ("notes.txt", "chatml", "does not write the messages"),
        ("config.json", "{}", 'has no "chat_template"'),
    ],
)
def test_what_is_no_template_is_refused(tmp_path, name, text, message):
    if text:
        (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=rf"--task\.chat_template .*{name} {message}"):
        adopt_template(copy.deepcopy(spacing_tokenizer()), str(tmp_path / name))
