"""Rows that are packed whole are learned as if each were alone."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening

from architectures import ARCHITECTURES
from cases import RunLog, train_all
from dstrainer.data.text.collate import flat_batch, model_inputs
from dstrainer.models.sharded_loading import plain_context
from dstrainer.tasks import CausalLM
from reference import plain_loop
from text_loading import write_jsonl
from tiny_models import VOCABULARY, tiny_llama

RECURRENT = {"qwen3_next", "qwen3_5_text", "qwen3_5", "nemotron_h"}
SEQ_LEN = 32


def prompted_rows(count):
    rng = random.Random(0)
    rows = []
    for _ in range(count):
        ids = [rng.randrange(3, VOCABULARY) for _ in range(rng.randint(4, 20))]
        prompt = rng.randint(0, 3)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


ROWS = prompted_rows(9)


def mean_loss_row_by_row(model):
    """With transformers' own loss. Also the share of the targets that the model predicts."""
    total = correct = count = 0
    for row in ROWS:
        ids, labels = torch.tensor([row["input_ids"]]), torch.tensor([row["labels"]])
        output = model(input_ids=ids, labels=labels, use_cache=False)
        targets = int((labels[:, 1:] != -100).sum())
        total += output.loss * targets
        correct += int((output.logits[:, :-1].argmax(-1) == labels[:, 1:]).sum())
        count += targets
    return total / count, correct / count


def gradients(model, loss):
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return torch.autograd.grad(loss, trained, materialize_grads=True)


@pytest.mark.parametrize(("name", "attention"), [*((name, None) for name in ARCHITECTURES), ("gemma3_text", "eager")])
def test_the_loss_and_gradient_are_those_of_separate_rows(tmp_path, caplog, name, attention):
    ARCHITECTURES[name]().save_pretrained(tmp_path / "model")
    task = CausalLM(str(tmp_path / "model"), str(write_jsonl(tmp_path, *ROWS)), seq_len=SEQ_LEN, attention=attention)
    samples = list(task.train_data())
    assert (len(samples) == len(ROWS)) == ("rows are not packed" in caplog.text) == (name in RECURRENT)
    networks = task.build_networks(plain_context())
    model = networks["model"].train()
    batch = task.collate(samples)
    actual = task.loss(networks, batch).total / task.count(batch)
    expected, _ = mean_loss_row_by_row(model)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
    torch.testing.assert_close(gradients(model, actual), gradients(model, expected), rtol=0, atol=1e-5)
    assert task.tokens_in_batch(batch) == sum(len(row["input_ids"]) for row in ROWS)


def test_a_run_on_two_ranks_follows_plain_pytorch_on_separate_rows(tmp_path):
    tiny_llama().save_pretrained(tmp_path / "model")
    data = write_jsonl(tmp_path, *ROWS)
    blocks = len(CausalLM(str(tmp_path / "model"), str(data), seq_len=SEQ_LEN).train_data())
    assert blocks < len(ROWS) / 2
    options = {"task.model": tmp_path / "model", "task.data": data, "task.val_data": data, "task.seq_len": SEQ_LEN}
    options |= {"max_steps": 4, "global_batch_size": blocks, "micro_batch_size": 2, "precision": "fp32"}
    options |= {"optimizer.name": "adamw", "optimizer.lr": 0.003, "optimizer.weight_decay": 0.0}
    options |= {"schedule.name": "constant", "schedule.warmup_steps": 0, "gradient_checkpointing": True}
    presets = ["zero2_offload", "zero3"]
    train_all(2, [options | {"deepspeed": each, "output_dir": tmp_path / each} for each in presets], tmp_path)

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model").train()
    accuracies = []

    def mean_loss(places):
        loss, accuracy = mean_loss_row_by_row(model)
        accuracies.append(accuracy)
        return loss

    expected = plain_loop(model, torch.optim.AdamW(model.parameters(), 0.003, weight_decay=0.0), mean_loss, 4, blocks)
    val_loss, val_accuracy = mean_loss_row_by_row(model.eval())
    assert val_accuracy > accuracies[0]
    for preset in presets:
        run = RunLog(tmp_path / preset)
        assert run.column("loss") == pytest.approx(expected.losses, abs=1e-5)
        assert run.column("grad_norm") == pytest.approx(expected.norms, abs=1e-5)
        assert run.column("token_accuracy") == pytest.approx(accuracies)
        assert run.column("val_loss") == pytest.approx([val_loss.item()], abs=1e-5)
        assert run.column("val_token_accuracy") == pytest.approx([val_accuracy])


def test_the_batch_for_flash_attention_is_that_of_transformers_collator(tmp_path):
    tiny_llama().save_pretrained(tmp_path / "model")
    samples = list(CausalLM(str(tmp_path / "model"), str(write_jsonl(tmp_path, *ROWS)), seq_len=SEQ_LEN).train_data())
    batch = flat_batch(samples)
    text = batch["input_ids"][0].tolist()
    places = range(len(text))
    rows = sorted(
        ROWS, key=lambda row: next(n for n in places if text[n:][: len(row["input_ids"])] == row["input_ids"])
    )
    expected = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows)
    actual = model_inputs(batch, isolate_rows=True) | {"labels": batch["labels"]}
    torch.testing.assert_close(actual, dict(expected))
