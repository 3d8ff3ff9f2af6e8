"""The scripts for one host and for Slurm, ranks that are slow or orphaned, and hostfiles."""

import os
import signal
import sys

import psutil
import pytest

import launching
from cases import RunLog, words
from dstrainer import UserError
from dstrainer.distributed.hostfile import read_hostfile
from dstrainer.distributed.launcher import Placement
from dstrainer.doctor.checks import check_host
from hosts import wait_until
from probes import probe
from toy_task import TOY

LAUNCH = launching.CHECKOUT / "launch"
# A job that runs in the background ignores INT, and bash cannot trap what it was started ignoring.
AS_IN_A_TERMINAL = ["env", "--default-signal=INT"]
ENDLESS = TOY | {"max_steps": 100_000, "callbacks": [probe("Pause", seconds=0.1)]}


def started(command, folder, **env):
    process, run = launching.start([*command, *words(ENDLESS | {"output_dir": folder})], **env), RunLog(folder)
    wait_until(lambda: (folder / "metrics.jsonl").exists() and run.records, process)
    return process, run


def test_ctrl_c_to_the_local_script_saves_and_leaves_nothing(tmp_path):
    port = str(launching.free_port())
    script, run = started(
        [*AS_IN_A_TERMINAL, LAUNCH / "local.sh"], tmp_path / 'it\'s "my" run', RANKS="2", MASTER_PORT=port
    )
    family = psutil.Process(script.pid).children(recursive=True)
    os.killpg(script.pid, signal.SIGINT)
    result = launching.finish(script, 120)
    assert result.returncode == 75 and run.checkpoints == run.steps_with("loss")[-1:], result.stdout
    assert "on 2 cpu rank(s)" in run.text
    assert not [each for each in psutil.wait_procs(family, 5)[1] if each.status() != psutil.STATUS_ZOMBIE]


def test_a_rank_whose_launcher_has_gone_saves_and_leaves(tmp_path):
    command = ["deepspeed", "--num_gpus", 1, "--master_port", launching.free_port(), "--module", "dstrainer", "train"]
    launcher, run = started(command, tmp_path)
    launcher.kill()
    # This returns once the ranks have closed the pipe.
    assert "the end of rank 0's launcher (deepspeed)" in launching.finish(launcher, 120).stdout
    assert run.checkpoints == run.steps_with("loss")[-1:]


def test_a_rank_that_is_only_slow_is_waited_for_and_a_frozen_one_is_not(tmp_path):
    options = TOY | {"peer_timeout": 3, "output_dir": tmp_path, "max_steps": 3, "checkpoint.every": 1}
    options["callbacks"] = [probe("At", step=1, action="dawdle"), probe("At", step=3, action="SIGSTOP")]
    first, frozen = launching.start_ranks(2, ["-m", "dstrainer", "train", *words(options)])
    try:
        result = launching.finish(first, 120)
    finally:
        frozen.kill()
        launching.finish(frozen)
    assert result.returncode == 1 and "rank 1 on" in result.stdout and "no sign of life for 3 s" in result.stdout
    assert RunLog(tmp_path).steps_with("loss") == [1, 2, 3]


def test_the_slurm_script_saves_at_the_signal_and_requeues(tmp_path):
    """With stand-ins for Slurm's two commands, around a real run."""
    (tmp_path / "srun").write_text('#!/bin/bash\nwhile [[ $1 == --* ]]; do shift; done\nexec "$@"\n')
    (tmp_path / "scontrol").write_text(f'#!/bin/bash\necho "$@" >>{tmp_path}/calls\necho 127.0.0.1\n')
    for name in ("srun", "scontrol"):
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n1", "PATH": f"{tmp_path}:{launching.environment()['PATH']}"}
    script, run = started([LAUNCH / "slurm.sh"], tmp_path / "run", **slurm)
    script.send_signal(signal.SIGUSR1)
    assert launching.finish(script).returncode == 75 and run.checkpoints == run.steps_with("loss")[-1:]
    assert (tmp_path / "calls").read_text().splitlines()[-1] == "requeue 7"


def test_a_rank_finds_its_place_from_slurms_variables(monkeypatch):
    variables = {"STEP_NUM_TASKS": 20, "PROCID": 17, "LOCALID": 1, "NODEID": 2, "STEP_TASKS_PER_NODE": "8(x2),4"}
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert Placement.from_environment() == Placement(17, 20, 1, 4)


@pytest.mark.parametrize(
    "content",
    [
        b"a slots=2\nb slots=1",
        b"# ours\r\n\r\n  a\tslots=2  # fast\r\nb slots=1\r\n",
        b"\xef\xbb\xbfa slots=2\nb slots=1\n",
        "a slots=2\nb slots=1\n".encode("utf-16"),
        b"a slots = 2\nb SLOTS=1\n",
    ],
)
def test_hostfiles_as_people_type_them_and_whether_deepspeed_takes_them(tmp_path, content):
    from deepspeed.launcher.runner import fetch_hostfile

    (path := tmp_path / "hostfile").write_bytes(content)
    hostfile = read_hostfile(path)
    assert [(host.name, host.slots) for host in hostfile.hosts] == [("a", 2), ("b", 1)]
    try:
        is_taken = dict(fetch_hostfile(path)) == {"a": 2, "b": 1}
    except ValueError:
        is_taken = False
    assert is_taken == (not hostfile.deepspeed_objections)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a slots=2\nb\n", "line 2: 'b' is not a host and its number of GPUs"),
        ("a slots=2\n\nA slots=1\n", "line 3: A is on line 1 too"),
        ("-oProxyCommand=x slots=1\n", "is not one host's name"),
        ("a slots=0\n", "has 0 slots"),
        ("# none\n", "names no host"),
        ("".join(f"h{number} slots=1\n" for number in range(1025)), "more than 1024 hosts"),
    ],
    ids=["no slots", "twice", "option", "zero", "empty", "many"],
)
def test_a_bad_hostfile_is_refused_by_its_line(tmp_path, text, message):
    (tmp_path / "hostfile").write_text(text)
    with pytest.raises(UserError, match=message):
        read_hostfile(tmp_path / "hostfile")


def test_the_example_hostfile_is_valid():
    assert not read_hostfile(LAUNCH / "hostfile.example").deepspeed_objections


def test_doctor_alone_finds_nothing_wrong_here(tmp_path):
    result = launching.run([sys.executable, "-m", "dstrainer", "doctor", "--output_dir", tmp_path / "run"])
    assert result.returncode == 0 and "ok    all-reduce" in result.stdout, result.stdout


def test_doctor_gives_a_remedy_for_other_versions_and_too_many_slots():
    first = {"versions": {"torch": "2.13"}, "devices": 8, "kernel": "avx2", "memory": 2**40, "free": 2**40}
    findings = check_host("b", 8, first | {"versions": {"torch": "2.12"}, "devices": 4}, first)
    versions, slots = (finding.remedy for finding in findings if finding.verdict == "FAIL")
    assert "torch 2.13" in versions and "slots=4" in slots
