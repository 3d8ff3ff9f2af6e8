"""A run's folder tells the truth, and nothing of the user's is lost in it."""

import json
import shutil

import pytest
import transformers
import yaml

from cases import RunLog, train_here
from dstrainer import UserError
from dstrainer.checkpoint.locate import open_source
from dstrainer.data.video.manifest import read_rows
from tiny_models import token_rows, write_rows
from toy_task import TOY

RUN = TOY | {"max_steps": 4}


def recorded(folder, name="config.yaml"):
    return yaml.safe_load((folder / name).read_text())


def test_repeating_a_finished_run_with_another_rate_changes_no_record(tmp_path):
    train_here(RUN | {"output_dir": tmp_path})
    before = {name: (tmp_path / name).read_bytes() for name in ("config.yaml", "ds_config.json")}
    assert train_here(RUN | {"output_dir": tmp_path, "optimizer.lr": 0.5}) == "finished"
    assert {name: (tmp_path / name).read_bytes() for name in before} == before
    assert "nothing is trained and no option applies" in RunLog(tmp_path).text
    train_here(RUN | {"output_dir": tmp_path, "optimizer.lr": 0.001, "max_steps": 5})
    assert recorded(tmp_path)["optimizer"]["lr"] == 0.001


def test_the_users_own_files_stay_and_the_record_takes_other_names(tmp_path):
    own = {
        "config.yaml": "# tuned on Tuesday\nmax_steps: 2\n",
        "ds_config.json": '{\n  // ours\n  "train_batch_size": "auto", "zero_optimization": {"stage": 2}\n}\n',
        "config.resolved.yaml": "also mine\n",
    }
    for name, text in own.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "metrics.jsonl").write_bytes(b"caf\xe9\n")
    options = {
        "config": tmp_path / "config.yaml",
        **TOY,
        "deepspeed": tmp_path / "ds_config.json",
        "output_dir": tmp_path,
    }
    train_here(options)
    train_here(options | {"max_steps": 3})
    assert {name: (tmp_path / name).read_text() for name in own} == own
    assert (tmp_path / "metrics.discarded.jsonl").read_bytes() == b"caf\xe9\n"
    assert recorded(tmp_path, "config.resolved-2.yaml")["max_steps"] == 3
    assert json.loads((tmp_path / "ds_config.resolved.json").read_text())["train_batch_size"] == 12
    assert len(list(tmp_path.glob("*config*"))) == 5


def test_a_record_that_the_user_has_edited_is_theirs(tmp_path):
    train_here(RUN | {"output_dir": tmp_path})
    edited = (tmp_path / "config.yaml").read_text().replace("max_steps: 4", "max_steps: 6  # longer")
    (tmp_path / "config.yaml").write_text(edited)
    train_here({"config": tmp_path / "config.yaml"})
    assert (tmp_path / "config.yaml").read_text() == edited
    assert recorded(tmp_path, "config.resolved.yaml")["max_steps"] == RunLog(tmp_path).checkpoints[-1] == 6


def test_the_record_resumes_a_run_that_was_stopped(tmp_path):
    assert train_here(RUN | {"output_dir": tmp_path, "stop_at_step": 2, "resume": "never"}) == "stopped"
    assert train_here({"config": tmp_path / "config.yaml", "deepspeed": tmp_path / "ds_config.json"}) == "finished"
    assert RunLog(tmp_path).steps_with("loss") == [1, 2, 3, 4]


def test_a_record_without_a_checksum_is_ours_if_it_is_the_checkpoints(tmp_path):
    """As format version 1 first wrote them."""
    train_here(RUN | {"output_dir": tmp_path, "stop_at_step": 2})
    state = open_source(tmp_path).run_state
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(state.config, sort_keys=False))
    (tmp_path / "ds_config.json").write_text(json.dumps(state.deepspeed_config, indent=2) + "\n")
    train_here(RUN | {"output_dir": tmp_path})
    assert recorded(tmp_path)["stop_at_step"] is None
    assert not list(tmp_path.glob("*resolved*"))


def test_files_put_into_a_checkpoint_or_the_final_model_stay(language_job, tmp_path):
    options, run = (
        language_job | {"output_dir": tmp_path, "checkpoint.every": 1, "checkpoint.keep": 1},
        RunLog(tmp_path),
    )
    train_here(options | {"max_steps": 1})
    own = [run.checkpoint(1) / "notes.txt", tmp_path / "final" / "tokenizer.json"]
    for file in own:
        file.write_text("{}")
    train_here(options | {"max_steps": 3})
    assert run.checkpoints == [1, 3] and all(file.exists() for file in own)
    assert "it holds notes.txt" in run.text


@pytest.mark.parametrize("inside", ["runs/first", "."])
def test_a_run_inside_its_data_folder_is_not_data(language_job, tmp_path, inside):
    write_rows(tmp_path / "rows.jsonl", token_rows(20))
    options = language_job | {"task.data": tmp_path, "max_steps": 3, "checkpoint.mirror": tmp_path / "mirror"}
    options["output_dir"] = tmp_path / inside
    train_here(options | {"stop_at_step": 1})
    assert train_here(options) == "finished"
    train_here(options | {"output_dir": tmp_path / "runs/second", "checkpoint.mirror": None})
    for name in (inside, "runs/second"):
        assert open_source(tmp_path / name).run_state.identity["data"]["samples"] == 20


def test_sample_videos_are_not_clips(demo, tmp_path):
    for name in ("a.mp4", "samples/b.mp4", "run/samples/preview/c.mp4", "run/samples/mine.mp4"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(demo / "clips" / "val-0.mp4", tmp_path / name)
    train_here(RUN | {"output_dir": tmp_path / "run"})
    assert [row.name for row in read_rows(tmp_path)] == ["a.mp4", "run/samples/mine.mp4", "samples/b.mp4"]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"schedule.warmup_steps": 4}, None),
        ({"schedule.warmup_steps": 5}, "--schedule.warmup_steps"),
        ({"networks": {"student": {"schedule": {"warmup_steps": 9}}}}, "--networks.student.schedule.warmup_steps"),
        ({"deepspeed": {"scheduler": {"type": "WarmupLR"}}}, "takes 1000 steps and the run only 4"),
    ],
)
def test_a_warm_up_longer_than_the_run_is_named(tmp_path, options, named):
    if "deepspeed" in options:
        (tmp_path / "ds.json").write_text(json.dumps(options["deepspeed"]))
        options = {"deepspeed": tmp_path / "ds.json"}
    train_here(RUN | options | {"output_dir": tmp_path / "run"})
    warnings = [line for line in RunLog(tmp_path / "run").text.splitlines() if "never reaches its peak" in line]
    assert [named in line for line in warnings] == [True] * bool(named)


SIZES = {"vocab_size": 97, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bert", {}),
        ("bert", {"is_decoder": True}),
        ("roberta", {}),
        ("electra", {}),
        ("roformer", {}),
        ("bert-generation", {}),
        ("gpt_neox", {}),
        ("llama", {"is_causal": False}),
        ("gemma3_text", {"use_bidirectional_attention": True, "num_key_value_heads": 2}),
        ("gemma3_text", {"num_key_value_heads": 2}),
    ],
)
def test_a_model_is_refused_exactly_if_it_sees_later_tokens(language_job, tmp_path, kind, options):
    import torch

    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(tmp_path / "model")
    first, second = (model(torch.tensor([[5, 6, 7, last]])).logits[0, 0] for last in (8, 9))
    job = language_job | {"task.model": tmp_path / "model", "max_steps": 1, "output_dir": tmp_path / "run"}
    if torch.equal(first, second):
        assert train_here(job | {"precision": "fp32"}) == "finished"
    else:
        with pytest.raises(UserError, match="is not a causal model"):
            train_here(job)
