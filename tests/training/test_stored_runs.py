"""Runs that an earlier release left unfinished continue as they did under it, from its checkpoints and caches."""

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

import av
import pytest
import torch
import transformers
import wandb

from cases import RunLog, train_here
from launching import FIXTURES
from stored_runs import CONTINUE, LEARNING_RATE, WANDB_OFFLINE, cache_entries, restore

STORED = FIXTURES / "runs" / "54218d1"


@dataclass
class Resumed:
    """A stored run before the resume, after today's code has finished it, and after the release had."""

    before: RunLog
    today: RunLog
    release: RunLog
    folder: Path
    cache_entries_before: dict
    # The library calls that only a miss in a cache needs.
    cache_misses: list[str]


def resume(name, folder):
    restore(STORED / name, folder)
    entries = cache_entries(folder)
    misses = []
    with pytest.MonkeyPatch.context() as patch, contextlib.chdir(folder):
        for variable, value in (WANDB_OFFLINE | {"DSTRAINER_CACHE": "cache"}).items():
            patch.setenv(variable, value)
        note_calls(patch, av, "open", misses)
        note_calls(patch, transformers.PreTrainedTokenizerBase, "__call__", misses)
        try:
            assert train_here(CONTINUE) == "finished"
        finally:
            wandb.teardown()
    return Resumed(
        before=RunLog(STORED / name / "run"),
        today=RunLog(folder / "run"),
        release=RunLog(STORED / name / "continued"),
        folder=folder,
        cache_entries_before=entries,
        cache_misses=misses,
    )


def note_calls(patch, owner, name, calls):
    original = getattr(owner, name)

    def noted(*args, **kwargs):
        calls.append(f"{owner.__name__}.{name}")
        return original(*args, **kwargs)

    patch.setattr(owner, name, noted)


def run_state(run, step):
    return json.loads((run.checkpoint(step) / "index.json").read_text())["run_state"]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return resume("text", tmp_path_factory.mktemp("stored-text"))


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return resume("video", tmp_path_factory.mktemp("stored-video"))


@pytest.fixture(params=["text", "video"])
def resumed(request):
    return request.getfixturevalue(request.param)


def test_the_run_logs_the_releases_losses(resumed):
    assert resumed.today.records[: len(resumed.before.records)] == resumed.before.records
    for name in ("loss", "val_loss", "grad_norm", "lr"):
        assert resumed.today.steps_with(name) == resumed.release.steps_with(name)
        assert resumed.today.column(name) == pytest.approx(resumed.release.column(name), rel=1e-5)


@pytest.mark.parametrize("export", ["final", "final-ema"])
def test_the_run_reaches_the_releases_weights(resumed, export):
    actual = resumed.today.weights(export)
    expected = resumed.release.weights(export)
    # Another CPU rounds otherwise. That can change the 8-bit code of a moment, and so a few percent of one update.
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.05 * LEARNING_RATE)
    errors = torch.cat([(actual[key] - expected[key]).flatten() for key in expected])
    assert errors.abs().mean() < 1e-4 * LEARNING_RATE


def test_the_last_checkpoint_has_the_releases_position_and_identity(resumed):
    actual = run_state(resumed.today, 6)
    expected = run_state(resumed.release, 6)
    for key in ("step", "samples_seen", "validated_step", "cursors", "ema", "identity"):
        assert actual[key] == expected[key]


def test_no_option_seems_changed_but_the_limit_that_stopped_the_run(resumed):
    changed = re.findall(r"Changed since the checkpoint: (\S+)", resumed.today.text)
    assert set(changed) <= {"max_minutes"}


def test_the_stored_caches_are_used_and_not_rebuilt(resumed):
    assert resumed.cache_entries_before
    assert resumed.cache_misses == []
    assert cache_entries(resumed.folder) == resumed.cache_entries_before


def test_the_best_checkpoint_stays_the_best(text):
    stored = run_state(text.before, 4)["callbacks"]["dstrainer.CheckpointPolicy"]
    assert stored["best_step"] == 2
    assert run_state(text.today, 6)["callbacks"]["dstrainer.CheckpointPolicy"] == stored
    assert text.today.checkpoints == text.release.checkpoints == [2, 6]


def test_the_validation_that_was_put_off_takes_place(text):
    assert run_state(text.before, 4)["callbacks"]["dstrainer.Validation"] == {"put_off": True}
    assert text.before.steps_with("val_loss") == [2]
    assert text.today.steps_with("val_loss") == [2, 4, 6]


def test_wandb_continues_the_same_run(text):
    stored = run_state(text.before, 4)["callbacks"]["dstrainer.WeightsAndBiases"]
    assert run_state(text.today, 6)["callbacks"]["dstrainer.WeightsAndBiases"] == stored
    (file,) = text.today.folder.glob("wandb/offline-run-*/*.wandb")
    assert file.name == f"run-{stored['id']}.wandb"
