"""What CausalLM makes of its data options, in a new run, in one that version 1 began, and in `dstrainer preview`."""

import copy
import json

import pytest

from cases import RunLog, train_here
from dstrainer import UserError
from dstrainer.cli import main
from dstrainer.tasks import CausalLM, TextSource
from text_loading import spacing_tokenizer, write_jsonl
from tiny_models import tiny_llama
from version_1_data import write_model_and_data

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    """It has a chat template, and does not stop at the end of a turn."""
    folder = tmp_path_factory.mktemp("base-model")
    tokenizer = copy.deepcopy(spacing_tokenizer())
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    tiny_llama(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)
    return folder


# From commit 54218d1: the data's identity, and the name of its cache entry.
@pytest.mark.parametrize(
    ("pack", "samples", "tokens", "digest", "entry"),
    [
        (True, 2, 74, "7bb58e7d514d102a44a96492dea4852f", "27012bb200174b6aaf8cd553c8c885d2"),
        (False, 3, 60, "5c2e721cf6751ce357faf4479d916cbf", "e1499098ec22bd0c8799f651555b1d3d"),
    ],
)
def test_a_run_of_version_1_keeps_its_samples(tmp_path, pack, samples, tokens, digest, entry):
    model, data = write_model_and_data(tmp_path)
    task = CausalLM(model, ["overruled.jsonl", data], seq_len=48, pack=pack)
    task.set_run_version(1)
    assert task.identity()["data"] == {"samples": samples, "tokens": tokens, "digest": digest}
    assert [each.path.stem for each in task.train_data().entries] == [entry]


@pytest.mark.parametrize(
    "options",
    [{"packing": "whole"}, {"val_fraction": 0.1}, {"chat_template": "t"}, {"data": [TextSource(path="d", weight=2)]}],
)
def test_a_run_of_version_1_refuses_later_options(options):
    with pytest.raises(UserError, match="resumes as it began"):
        CausalLM(**{"model": "m", "data": "d"} | options).set_run_version(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val_fraction": 1}, "val_fraction is 1; it must be above 0 and below 1"),
        ({"val_fraction": 0.1, "val_data": "v"}, "left out with --task.val_data"),
        ({"packing": "whole", "pack": False}, "left out with --task.pack false"),
        ({"data": []}, "--task.data is"),
        ({"data": [TextSource(path="d", weight=0)]}, "weight is 0; it must be above 0"),
    ],
)
def test_options_that_cannot_hold(options, message):
    with pytest.raises(UserError, match=message):
        CausalLM(**{"model": "m", "data": "d"} | options)


def test_a_run_on_weighted_chats_resumes_as_it_began_and_stops_at_the_end_of_a_turn(base_model, tmp_path):
    files = [write_jsonl(tmp_path, *[chat("hello", word)] * 10, name=f"{word}.jsonl") for word in ("yes", "no")]
    options = {"task.model": base_model, "task.val_fraction": 0.2, "task.seq_len": 64, "precision": "fp32"}
    options |= {"task.data": [{"path": str(files[0]), "weight": 3}, str(files[1])]}
    options |= {"max_steps": 3, "global_batch_size": 2}
    train_here(options | {"output_dir": tmp_path / "whole"})
    for stop in (1, None):
        train_here(options | {"output_dir": tmp_path / "parts", "stop_at_step": stop})
    whole, parts = RunLog(tmp_path / "whole"), RunLog(tmp_path / "parts")
    assert parts.column("loss") == whole.column("loss")
    assert parts.column("val_loss")[-1] == whole.column("val_loss")[-1]
    generation = json.loads((whole.folder / "final" / "generation_config.json").read_text())
    assert generation["eos_token_id"] == [len(spacing_tokenizer()), spacing_tokenizer().eos_token_id]
    options["task.data"][0]["weight"] = 1
    with pytest.raises(UserError, match=r"data\.weights was \[3\.0, 1\.0\]"):
        train_here(options | {"output_dir": tmp_path / "parts"})


def test_a_small_weighted_source_need_not_give_validation_rows(base_model, tmp_path, caplog):
    large = TextSource(path=str(write_jsonl(tmp_path, *[chat("hello", "yes")] * 100, name="large.jsonl")))
    small = TextSource(path=str(write_jsonl(tmp_path, chat("hello", "no"), name="small.jsonl")), weight=2)
    for sources in ([large, small], [small, large]):
        task = CausalLM(str(base_model), sources, val_fraction=0.02, pack=False)
        assert (len(task.train_data()), len(task.val_data())) == (99, 2)
    assert "small.jsonl gives no validation samples" in caplog.text
    with pytest.raises(UserError, match="too few rows"):
        CausalLM(str(base_model), [small, small], val_fraction=0.02).val_data()


def test_preview_marks_the_loss_and_counts_the_rows(base_model, tmp_path, capsys):
    rows = [
        chat("hello", "yes"),
        chat("the", "no"),
        chat("hello", "yes " * 99),
        {"messages": chat("a", "b")["messages"][:1]},
    ]
    options = [f"--task.model={base_model}", f"--task.data={write_jsonl(tmp_path, *rows)}", "--task.seq_len=64"]
    assert main(["preview", *options]) == 0
    shown = capsys.readouterr().out
    assert "user: hello<end>assistant:⟦ yes<end>⟧\n--- Next row" in shown
    assert "user: the<end>assistant:⟦ no<end>⟧" in shown
    table = dict(line.strip().rsplit("  ", 1) for line in shown.partition("Training data\n")[2].splitlines())
    counts = {label.strip(): value.split()[0] for label, value in table.items()}
    assert [counts[label] for label in ("rows", "rows truncated", "rows dropped", "samples")] == ["4", "1", "1", "2"]
    task = CausalLM(str(base_model), str(tmp_path / "data.jsonl"), seq_len=64)
    batch = task.collate(list(task.train_data()))
    assert counts["tokens"] == str(task.tokens_in_batch(batch))
    assert counts["tokens with loss"] == str(task.count(batch))

    assert main(["preview", *options, "--tokens", "--samples=1"]) == 0
    assert f"{spacing_tokenizer().convert_tokens_to_ids('▁yes')}  ⟦'▁yes'⟧" in capsys.readouterr().out


def test_preview_sends_no_control_character_to_the_terminal(tmp_path, capsys):
    model, _ = write_model_and_data(tmp_path)
    data = write_jsonl(tmp_path, {"text": "red \x1b[31m ⟧ text"})
    assert main(["preview", f"--task.model={model}", f"--task.data={data}"]) == 0
    assert "red⟦ \\x1b[31m \\u27e7 text<|im_end|>⟧" in capsys.readouterr().out
