"""Every orderly end saves: after an error that all ranks share, while steps are skipped, and on a hang-up."""

import os
import pty
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import launching
from cases import RunLog, assert_same_bits, callback, train_here, train_on_ranks, words
from dstrainer import Callback, UnreadableSample, UserError
from dstrainer.utils.signals import STOP_SIGNALS
from hosts import wait_until
from probes import probe
from toy_task import TOY, Points, Toy

RUN = TOY | {"max_steps": 8, "checkpoint.every": 2, "checkpoint.keep": 1}


class Ailing(Toy):
    """From a step on its loss is not finite, or its validation fails."""

    def __init__(self, ailment: str = "", since: int = 3):
        super().__init__()
        self.ailment, self.since = ailment, since

    def begin_step(self, step):
        self.is_ill = step.number >= self.since
        if self.is_ill and self.ailment == "validation" and not step.training:
            raise UserError("validation is broken")

    def loss(self, networks, batch):
        loss = super().loss(networks, batch)
        if self.is_ill and self.ailment == "nan":
            loss.total = loss.total * torch.nan
        return loss


class Rotting(Toy):
    def train_data(self):
        return RottingPoints(600, 0)


class RottingPoints(Points):
    def __getitem__(self, index):
        if index % 10 == 0:
            raise UnreadableSample(f"point {index} is torn")
        return super().__getitem__(index)


@dataclass
class TermAtSkip(Callback):
    skips: int

    def on_log(self, trainer, record):
        is_last_rank = trainer.rank == torch.distributed.get_world_size() - 1
        if "skipped" in record and record["skipped_steps"] == self.skips and is_last_rank:
            os.kill(os.getpid(), signal.SIGTERM)


AILING = RUN | {"task": "test_endings.Ailing"}
POISONED = RUN | {"task.samples": 120, "task.poisoned": [1, 2, 3, 4, 5, 6], "checkpoint.every": 0}
CASES = {
    "nan": AILING | {"task.ailment": "nan"},
    "nan-from-the-start": AILING | {"task.ailment": "nan", "task.since": 0},
    "term-while-skipping": AILING
    | {"task.ailment": "nan", "callbacks": [callback("test_endings.TermAtSkip", skips=2)]},
    "validation": AILING | {"task.ailment": "validation", "validation.every": 3},
    "unreadable": RUN
    | {"task": "test_endings.Rotting", "max_unreadable": 0.01, "max_steps": 99, "checkpoint.every": 0},
    "hang-up": RUN | {"callbacks": [probe("At", step=3, action="SIGHUP")]},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("endings")
    cases = [options | {"output_dir": folder / name} for name, options in CASES.items()]
    # The test itself may run under nohup.
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    outcomes = train_on_ranks(2, cases, folder, A_PROCESS_OF_ITS_OWN="1")
    signal.signal(signal.SIGHUP, previous)
    return {name: (outcome, RunLog(folder / name)) for name, outcome in zip(CASES, outcomes, strict=True)}


def test_non_finite_steps_end_with_a_checkpoint_that_replaces_no_other(runs):
    outcome, run = runs["nan"]
    assert "10 steps in a row were skipped after step 3" in outcome
    assert run.checkpoints == [2, 3]
    assert train_here(AILING | {"output_dir": run.folder}) == "finished"
    assert run.steps_with("loss") == list(range(1, 9))
    assert run.column("skipped_steps")[-1] == len(run.column("skipped")) == 10


def test_a_run_that_has_learned_nothing_saves_nothing(runs):
    outcome, run = runs["nan-from-the-start"]
    assert "skipped after step 0" in outcome and run.checkpoints == []


def test_term_is_heard_while_steps_are_skipped(runs):
    outcome, run = runs["term-while-skipping"]
    assert (outcome, run.checkpoints, len(run.column("skipped"))) == ("preempted", [3], 2)


def test_a_stop_at_a_skipped_step_resumes_to_the_same_bits_and_log(tmp_path):
    unbroken, broken = RunLog(tmp_path / "unbroken"), RunLog(tmp_path / "broken")
    train_here(POISONED | {"output_dir": unbroken.folder})
    assert train_here(POISONED | {"output_dir": broken.folder}, TermAtSkip(3)) == "preempted"
    assert broken.checkpoints
    train_here(POISONED | {"output_dir": broken.folder})
    assert_same_bits(broken.weights(), unbroken.weights())
    for column in ("step", "loss", "skipped_steps"):
        assert broken.column(column) == unbroken.column(column)


def test_a_failed_validation_loses_no_step_and_is_made_up_for(runs):
    outcome, run = runs["validation"]
    assert "validation is broken" in outcome and run.checkpoints == [2, 3]
    train_here(AILING | {"validation.every": 3, "output_dir": run.folder})
    assert run.steps_with("val_loss") == [3, 6, 8]


def test_so_is_the_validation_that_a_failed_callback_has_kept_from_running(tmp_path):
    options = RUN | {"validation.every": 3, "output_dir": tmp_path}
    with pytest.raises(ZeroDivisionError):
        train_here(options | {"callbacks": [probe("At", step=3, action="raise")]})
    assert RunLog(tmp_path).checkpoints == [2, 3]
    train_here(options)
    assert RunLog(tmp_path).steps_with("val_loss") == [3, 6, 8]


def test_too_many_unreadable_samples_end_with_a_checkpoint_and_again_on_a_resume(runs):
    outcome, run = runs["unreadable"]
    last = run.steps_with("loss")[-1]
    assert "more than --max_unreadable" in outcome and run.checkpoints == [last]
    with pytest.raises(UserError, match="more than --max_unreadable"):
        train_here(CASES["unreadable"] | {"output_dir": run.folder})
    assert run.steps_with("loss")[-1] == last


def test_hup_acts_as_term(runs):
    outcome, run = runs["hang-up"]
    assert (outcome, run.checkpoints) == ("preempted", [3]) and "SIGHUP to rank 1" in run.text


def test_under_nohup_it_does_not(tmp_path):
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train_here(CASES["hang-up"] | {"output_dir": tmp_path}) == "finished"
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_a_terminal_that_goes_away_saves_the_run(tmp_path):
    ours, theirs = pty.openpty()
    options = TOY | {"output_dir": tmp_path, "max_steps": 100_000, "callbacks": [probe("Pause", seconds=0.1)]}
    command = ["env", "--default-signal=HUP", "setsid", "--ctty", "--wait", "dstrainer", "train", *words(options)]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=launching.environment())
    os.close(theirs)
    run = RunLog(tmp_path)
    try:
        wait_until(lambda: (tmp_path / "metrics.jsonl").exists() and run.records, process)
        os.close(ours)
        assert process.wait(120) == 75, run.text
    finally:
        process.kill()
    assert run.checkpoints == run.steps_with("loss")[-1:]


CALLER = """
import signal, sys
from dstrainer.cli import main
from dstrainer.utils.signals import STOP_SIGNALS

def own(number, frame): ...

for number in STOP_SIGNALS:
    signal.signal(number, own)
status = main(sys.argv[1:])
print("status", status, "own handlers", sum(signal.getsignal(number) is own for number in STOP_SIGNALS))
"""


def test_a_caller_of_main_gets_its_handlers_back(tmp_path):
    options = RUN | {"output_dir": tmp_path, "callbacks": [probe("At", step=1, action="SIGTERM")]}
    result = launching.run([sys.executable, "-c", CALLER, "train", *words(options)])
    assert f"status 75 own handlers {len(STOP_SIGNALS)}" in result.stdout, result.stdout


def test_a_full_disk_ends_tensorboards_log_and_not_the_run(tmp_path, capfd):
    class FillDisk(Callback):
        def on_step_end(self, trainer, metrics):
            if trainer.step == 2:
                (file,) = (tmp_path / "tensorboard").iterdir()
                file.unlink()
                file.symlink_to(Path("/dev/full"))

    assert train_here(RUN | {"output_dir": tmp_path}, FillDisk()) == "finished"
    assert RunLog(tmp_path).text.count("ends here: No space left on device") == 1
    assert "Traceback" not in capfd.readouterr().err
