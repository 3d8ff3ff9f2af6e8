"""What a resume refuses, falls back from, and announces."""

import errno
import json
import re
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cases import RunLog, assert_same_bits, train_all, train_here
from dstrainer import UserError
from dstrainer.checkpoint.locate import open_source
from dstrainer.cli import main
from probes import load_dump, probe
from tiny_models import tiny_llama, token_rows, write_rows
from toy_task import TOY

RUN = TOY | {"max_steps": 6, "checkpoint.every": 2, "ema.decay": 0.9, "optimizer.name": "adamw", "validation.every": 2}
FIXED_ACCUMULATION = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3}
BY_FILE = RUN | {"global_batch_size": None, "micro_batch_size": None}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Runs on two ranks; all but `unbroken` have stopped at step 4."""
    folder = tmp_path_factory.mktemp("originals")
    (folder / "fixed.json").write_text(json.dumps(FIXED_ACCUMULATION))
    cases = {
        "unbroken": RUN,
        "stopped": RUN | {"stop_at_step": 4},
        "other": RUN | {"stop_at_step": 4, "seed": 1},
        "fixed": BY_FILE | {"stop_at_step": 4, "deepspeed": folder / "fixed.json"},
    }
    train_all(2, [options | {"output_dir": folder / name} for name, options in cases.items()], folder)
    return folder


@pytest.fixture
def run(originals, tmp_path):
    return RunLog(shutil.copytree(originals / "stopped", tmp_path / "run"))


def resume(run, **options):
    return train_here(RUN | {"output_dir": run.folder} | options)


def contents(folder):
    return {
        file: file.read_bytes()
        for file in folder.rglob("*")
        if file.is_file() and file.name not in ("train.log", ".lock")
    }


def flip(position):
    def damage(file, originals):
        content = bytearray(file.read_bytes())
        content[position] ^= 1
        file.write_bytes(content)

    return damage


def swap(file, originals):
    shutil.copy(originals / "other" / "checkpoints" / file.parent.name / file.name, file)


DAMAGE = {
    "flipped-data": ("master-00001.safetensors", flip(-100)),
    "flipped-header": ("master-00000.safetensors", flip(30)),
    "flipped-moment": ("optimizer-00000.safetensors", flip(-5)),
    "flipped-average": ("ema-00000.safetensors", flip(-1)),
    "flipped-frozen": ("frozen-00001.safetensors", flip(-1)),
    "flipped-index": ("index.json", flip(-20)),
    "cut": ("optimizer-00001.safetensors", lambda file, _: file.write_bytes(file.read_bytes()[:-1])),
    "cut-index": ("index.json", lambda file, _: file.write_bytes(file.read_bytes()[:500])),
    "missing": ("master-00001.safetensors", lambda file, _: file.unlink()),
    "missing-index": ("index.json", lambda file, _: file.unlink()),
    "another-save": ("master-00001.safetensors", swap),
}


@pytest.mark.parametrize(("name", "damage"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named_and_auto_falls_back(run, originals, capsys, name, damage):
    damage(run.checkpoint(4) / name, originals)
    assert main(["inspect", str(run.checkpoint(4)), "--verify"]) == 2
    assert name in capsys.readouterr().err
    before = contents(run.folder)
    with pytest.raises(UserError, match=name):
        resume(run, resume=run.checkpoint(4))
    assert contents(run.folder) == before

    assert resume(run) == "finished"
    assert re.search(f"WARNING .*{name}.* Falling back to .*step-00000002", run.text)
    assert run.steps_with("loss") == [1, 2, 3, 4, 5, 6] and run.steps_with("val_loss") == [2, 4, 6]
    assert run.column("loss") == pytest.approx(RunLog(originals / "unbroken").column("loss"), abs=1e-5)
    assert (run.folder / "checkpoints" / "damaged-1-step-00000004").is_dir()


def test_verify_sees_a_flip_in_any_part_of_any_file(run):
    for file in filter(lambda path: path.is_file(), run.checkpoint(4).rglob("*")):
        content = file.read_bytes()
        for position in range(0, len(content), len(content) // 40):
            flip(position)(file, None)
            with pytest.raises(UserError, match=re.escape(file.name)):
                open_source(run.checkpoint(4)).verify()
            file.write_bytes(content)
    open_source(run.checkpoint(4)).verify()


def test_auto_never_starts_afresh_over_damaged_checkpoints(run):
    for step in (2, 4):
        flip(-1)(run.checkpoint(step) / "master-00000.safetensors", None)
    before = contents(run.folder)
    with pytest.raises(UserError, match=r"No checkpoint .* is whole"):
        resume(run)
    assert contents(run.folder) == before


def edit_index(run, old, new):
    index = run.checkpoint(4) / "index.json"
    index.write_text(index.read_text().replace(old, new))


def test_a_newer_format_is_refused_and_not_fallen_back_from(run):
    edit_index(run, '"version": 1', '"version": 99')
    with pytest.raises(UserError, match=r"format version 99.*Upgrade"):
        resume(run)


def test_an_index_cannot_point_outside_its_folder(run):
    edit_index(run, '"master-00000', '"../step-00000002/master-00000')
    with pytest.raises(UserError, match="points outside its folder"):
        open_source(run.folder)


def test_never_overwrites_nothing(run):
    before = contents(run.folder)
    with pytest.raises(UserError, match="--resume never"):
        resume(run, resume="never")
    assert contents(run.folder) == before


def test_a_final_model_without_checkpoints_is_not_overwritten(originals, tmp_path):
    run = RunLog(shutil.copytree(originals / "unbroken", tmp_path / "run"))
    shutil.rmtree(run.folder / "checkpoints")
    with pytest.raises(UserError, match="would be overwritten"):
        resume(run)


def test_going_back_keeps_the_later_checkpoint_and_logs_no_step_twice(run):
    resume(run, resume=run.checkpoint(2), **{"optimizer.lr": 0.001})
    assert (run.folder / "checkpoints" / "superseded-1-step-00000004" / "index.json").exists()
    assert run.column("lr") == [0.003] * 2 + [0.001] * 4
    assert len((run.folder / "metrics.discarded.jsonl").read_text().splitlines()) == 3
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("lr")] == [
        (step, pytest.approx(lr)) for step, lr in enumerate(run.column("lr"), start=1)
    ]


def test_a_command_that_goes_back_does_so_once(run):
    resume(run, resume=run.checkpoint(2), stop_at_step=5)
    resume(run, resume=run.checkpoint(2))
    assert re.findall(r"Resumed from .* at step (\d)", run.text) == ["2", "5"]


def test_a_read_error_that_may_pass_is_not_taken_for_damage(run, monkeypatch):
    def stale(*arguments):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr("os.preadv", stale)
    with pytest.raises(UserError, match=r"step-00000004.*Stale file handle"):
        resume(run)
    assert run.checkpoints == [2, 4]


@pytest.mark.parametrize("damage", ["flipped-frozen", "cut"])
def test_damage_that_all_checkpoints_share_is_made_good_from_the_task(tmp_path, damage):
    options = TOY | {"max_steps": 6, "checkpoint.every": 2}
    train_here(options | {"output_dir": tmp_path / "unbroken"})
    run = RunLog(tmp_path / "run")
    train_here(options | {"output_dir": run.folder, "stop_at_step": 4})
    DAMAGE[damage][1](run.checkpoint(4) / "frozen-00000.safetensors", None)
    # Another seed builds another teacher.
    with pytest.raises(UserError, match=r"(?s)No checkpoint in .* is whole.*cannot stand in"):
        train_here(options | {"output_dir": run.folder, "seed": 1})
    train_here(options | {"output_dir": run.folder})
    assert "step-00000004, with the frozen weights as the task has built them" in run.text
    assert_same_bits(run.weights(), RunLog(tmp_path / "unbroken").weights())
    open_source(run.checkpoint(6)).verify()


def test_frozen_weights_keep_their_precision_through_a_leg_in_bf16(run):
    before = open_source(run.folder).read("teacher/0.weight", 0, 4800)
    resume(run, precision="bf16")
    assert_same_bits(open_source(run.checkpoint(6)).read("teacher/0.weight", 0, 4800), before)


def test_new_data_is_read_from_its_start(run):
    resume(run, max_steps=None, **{"task.samples": 30, "checkpoint.allow_changes": ["data"]})
    assert run.steps_with("loss")[-1] == 4 + 3


def test_a_command_that_resumes_from_elsewhere_can_be_repeated(run, originals, tmp_path):
    branch = RunLog(tmp_path / "branch")
    resume(branch, resume=run.folder, stop_at_step=5)
    resume(branch, resume=run.folder)
    assert branch.steps_with("loss") == [5, 6]
    with pytest.raises(UserError, match="the two runs would be mixed"):
        resume(branch, resume=originals / "other")


def test_changed_rate_length_and_batch_are_applied_and_announced(run):
    resume(run, max_steps=7, global_batch_size=8, **{"optimizer.lr": 0.001})
    for change in (
        "optimizer.lr was 0.003, and is now 0.001",
        "max_steps was 6, and is now 7",
        "size was 12, and is now 8",
    ):
        assert change in run.text
    assert run.column("lr") == [0.003] * 4 + [0.001] * 3
    assert open_source(run.folder).run_state.samples_seen == 4 * 12 + 3 * 8


def test_the_global_batch_stands_where_the_file_fixes_the_accumulation(originals, tmp_path):
    run = RunLog(shutil.copytree(originals / "fixed", tmp_path / "run"))
    options = BY_FILE | {"deepspeed": originals / "fixed.json", "output_dir": run.folder}
    train_here(options | {"stop_at_step": 5})
    train_here(options)
    assert json.loads((run.folder / "ds_config.json").read_text())["gradient_accumulation_steps"] == 6
    assert run.column("loss") == pytest.approx(RunLog(originals / "unbroken").column("loss"), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task.outputs": 6}, r"misshapen: student/head.weight \(stored \[5, 131\], needed \[6, 131\]\)"),
        ({"task.batch_norm": True}, "missing: student/norm.running_mean"),
        ({"task.samples": 51}, "data.samples was 50, and is now 51"),
        ({"task.train_teacher": True}, "did not train teacher/0.weight.*--checkpoint.fresh_unfrozen"),
        ({"optimizer.name": "came", "deepspeed": "zero0"}, "--checkpoint.load_optimizer false"),
        ({"max_steps": 3}, "--max_steps is 3"),
    ],
)
def test_changes_that_are_refused(run, options, message):
    before = contents(run.folder)
    with pytest.raises(UserError, match=message):
        resume(run, **options)
    assert contents(run.folder) == before


def moment_norms(dump):
    return {key: float(tensors["exp_avg"].norm()) for key, *_, tensors in dump["moments"]}


def test_newly_unfrozen_parameters_start_fresh(run):
    resume(run, callbacks=[probe("Dump")], **{"task.train_teacher": True, "checkpoint.fresh_unfrozen": True})
    start, end = load_dump(run.folder, "start", 4), load_dump(run.folder, "end", 6)
    assert (end["steps"]["teacher/0.weight"], end["steps"]["student/gain"]) == (2, 6)
    assert moment_norms(start)["teacher/0.weight"] == 0 < moment_norms(start)["student/third.weight"]
    assert_same_bits(start["ema"]["teacher/0.weight"], start["masters"]["teacher/0.weight"])
    assert not torch.equal(end["masters"]["teacher/0.weight"], start["masters"]["teacher/0.weight"])


def test_resume_without_optimizer_state(run):
    resume(run, callbacks=[probe("Dump")], **{"checkpoint.load_optimizer": False})
    start = load_dump(run.folder, "start", 4)
    assert set(moment_norms(start).values()) == {0} == set(start["steps"].values())
    assert_same_bits(start["masters"]["student/gain"], open_source(run.checkpoint(4)).read("student/gain", 0, 1))


def test_a_language_model_and_its_data_may_move_but_not_change(language_job, tmp_path):
    options = language_job | {"max_steps": 4, "output_dir": tmp_path / "run"}
    train_here(options | {"stop_at_step": 1})
    tiny_llama(seed=5).save_pretrained(tmp_path / "other-weights")
    tiny_llama(rms_norm_eps=0.1).save_pretrained(tmp_path / "other-config")
    other_data = write_rows(tmp_path / "other.jsonl", token_rows(20, seed=9))
    for change, message in [
        ({"task.model": tmp_path / "other-weights"}, "model.weights_digest was"),
        ({"task.model": tmp_path / "other-config"}, "model.rms_norm_eps was 1e-06, and is now 0.1"),
        ({"task.data": other_data}, "data.digest was"),
    ]:
        with pytest.raises(UserError, match=message):
            train_here(options | change)
    moved = {
        "task.model": shutil.copytree(language_job["task.model"], tmp_path / "moved"),
        "task.data": shutil.copy(language_job["task.data"], tmp_path / "moved.jsonl"),
    }
    assert train_here(options | moved | {"stop_at_step": 2}) == "stopped"
    assert train_here(options | {"task.data": other_data, "checkpoint.allow_changes": ["data"]}) == "finished"


def test_inspect(run, capsys):
    assert main(["inspect", str(run.folder), "--verify", "--json"]) == 0
    described = json.loads(capsys.readouterr().out)
    assert [described[key] for key in ("step", "world_size", "stage", "ema", "verified")] == [4, 2, 2, True, True]
    assert described["bytes"] == sum(file.stat().st_size for file in run.checkpoint(4).rglob("*") if file.is_file())
    assert described["networks"]["teacher"]["frozen"] == 16 * 300 + 300 + 300 * 5 + 5
    assert main(["inspect", str(run.folder / "checkpoints")]) == 0
    assert re.search(r"^step +4$", capsys.readouterr().out, re.MULTILINE)
