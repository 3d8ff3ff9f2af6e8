"""KILL at any moment loses nothing: the same command finishes with the unbroken run's weights."""

import json
import signal
import sys

import pytest

import launching
from cases import RunLog, assert_same_bits
from dstrainer.checkpoint.locate import open_source
from kill_script import STAGES
from toy_task import TOY

RUN = TOY | {"max_steps": 8, "checkpoint.every": 2, "checkpoint.keep": 1, "ema.decay": 0.9, "task.dropout": 0.1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("kills")
    result = launching.run([sys.executable, launching.SUPPORT / "kill_script.py", scratch, json.dumps(RUN)])
    assert result.returncode == 0, result.stdout
    return scratch


@pytest.mark.parametrize("name", [*STAGES, "random"])
def test_the_same_command_finishes_the_run(folder, name):
    first, *_, last = json.loads((folder / "results.json").read_text())[name]
    assert -signal.SIGKILL in first and last == [0, 0]
    run, unbroken = RunLog(folder / name), RunLog(folder / "unbroken")
    assert run.column("loss") == unbroken.column("loss")
    for final in ("final", "final-ema"):
        assert_same_bits(run.weights(final), unbroken.weights(final))
    open_source(run.folder).verify()
    assert "Falling back" not in run.text
    assert [path.name for path in run.folder.rglob(".*")] == [".lock"]
