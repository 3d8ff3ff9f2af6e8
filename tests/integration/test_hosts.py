"""Real launchers across hosts, which fail."""

import json
import os
import re
import signal
import time
from contextlib import closing

import pytest

import launching
from cases import RunLog, words
from dstrainer.checkpoint.locate import open_source
from hosts import Cluster, losses_of_one_process, pid_of, wait_until, why_not
from probes import probe
from toy_task import TOY

pytestmark = pytest.mark.skipif(bool(why_not()), reason=str(why_not()))

LAUNCH = launching.CHECKOUT / "launch"
# Two ranks do not divide this batch.
RUN = TOY | {"max_steps": 6, "optimizer.name": "adamw", "global_batch_size": 9, "micro_batch_size": 3}
HELD = RUN | {"checkpoint.every": 1, "peer_timeout": 8, "callbacks": [probe("HeldOnce", step=4)]}


@pytest.fixture(scope="module")
def losses(tmp_path_factory):
    return losses_of_one_process(RUN, tmp_path_factory.mktemp("one-process"))


@pytest.fixture
def cluster(tmp_path):
    with closing(Cluster(tmp_path, 3)) as cluster:
        yield cluster


def assert_nothing_runs_on(*hosts):
    deadline = time.monotonic() + 15
    while (left := [line for host in hosts for line in host.processes()]) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert not left


@pytest.mark.parametrize("slots", [(1, 1), (2, 1)], ids=["even", "uneven"])
def test_deepspeeds_own_launcher_gives_one_processs_losses(cluster, tmp_path, losses, slots):
    carried = launching.environment(GLOO_SOCKET_IFNAME="eth0")
    names = ("PATH", "GLOO_SOCKET_IFNAME", "DS_ACCELERATOR", "OMP_NUM_THREADS")
    (tmp_path / ".deepspeed_env").write_text("".join(f"{name}={carried[name]}\n" for name in names))
    presets = ("zero2_offload", "zero3_offload")
    (tmp_path / "cases.json").write_text(
        json.dumps([RUN | {"deepspeed": name, "output_dir": name} for name in presets])
    )
    command = ["deepspeed", "--hostfile", cluster.hostfile(*slots), launching.SUPPORT / "cases.py", "cases.json"]
    result = launching.finish(cluster.login.start(command))
    assert result.returncode == 0, result.stdout
    for name in presets:
        assert RunLog(tmp_path / name).column("loss") == losses
        assert f"on {sum(slots)} cpu rank(s)" in RunLog(tmp_path / name).text


@pytest.mark.parametrize("shared", [True, False], ids=["shared folder", "own disks and a mirror"])
def test_the_script_finishes_on_the_hosts_that_are_left(cluster, tmp_path, losses, shared):
    name = """it's "my" 100% $run"""
    places = {"output_dir": name} if shared else {"output_dir": "local/run", "checkpoint.mirror": name}
    command = [
        LAUNCH / "hostfile.sh",
        cluster.hostfile(1, 1, 1),
        *words(HELD | places | {"deepspeed": "zero3_offload"}),
    ]
    script = cluster.login.start(command, HOST_TIMEOUT="5")
    wait_until((tmp_path / "held").exists, script)
    # With a shared folder, even rank 0's host can go.
    lost = cluster.nodes.pop(0 if shared else 1)
    lost.lose_power()
    result = launching.finish(script)
    assert result.returncode == 0, result.stdout
    assert "no sign of life" in result.stdout and f"{lost.name} does not answer" in result.stdout
    run = RunLog(tmp_path / name if shared else cluster.nodes[0].disk / "run")
    assert run.column("loss") == losses and run.weights()
    assert re.search(r"Resumed from .* at step 3 (.|\n)*world size was 3, and is now 2", run.text)
    assert_nothing_runs_on(cluster.login, *cluster.nodes)


def test_a_cut_link_ends_both_sides_within_the_timeout(cluster, tmp_path):
    options, hostfile = words(HELD | {"output_dir": "run"}), cluster.hostfile(1, 1)
    sides = [cluster.nodes[rank].start([LAUNCH / "no_ssh.sh", hostfile, rank, *options]) for rank in range(2)]
    wait_until((tmp_path / "held").exists, *sides)
    cluster.nodes[1].cut_off()
    cut_at = time.monotonic()
    results = launching.finish_ranks(sides, 120)
    # The rest is for the ranks to tell each other, and for the launcher to notice.
    assert time.monotonic() - cut_at < HELD["peer_timeout"] + 15
    assert all(result.returncode == 1 and "no sign of life for 8 s" in result.stdout for result in results), results
    (checkpoint := open_source(tmp_path / "run")).verify()
    assert checkpoint.step == 3
    assert_nothing_runs_on(*cluster.nodes)


def test_term_to_the_script_has_all_hosts_save(cluster, tmp_path):
    options = RUN | {"output_dir": "run", "max_steps": 100_000, "callbacks": [probe("Pause", seconds=0.2)]}
    script = cluster.login.start([LAUNCH / "hostfile.sh", cluster.hostfile(1, 1), *words(options)])
    run = RunLog(tmp_path / "run")
    wait_until(lambda: (run.folder / "metrics.jsonl").exists() and run.records, script)
    os.kill(pid_of(script), signal.SIGTERM)
    result = launching.finish(script)
    assert result.returncode == 75 and run.checkpoints == run.steps_with("loss")[-1:], result.stdout
    assert_nothing_runs_on(cluster.login, *cluster.nodes)


def test_elastic_torchrun_resumes_after_a_node_leaves(cluster, tmp_path, losses):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=node1:29400", "--rdzv-id=job"]
    rendezvous.append("--rdzv-conf=last_call_timeout=4,keep_alive_interval=1,keep_alive_max_attempt=4")
    command = ["torchrun", "--nnodes=1:2", "--max-restarts=3", *rendezvous, "-m", "dstrainer", "train"]
    first, second = (node.start([*command, *words(HELD | {"output_dir": "run"})]) for node in cluster.nodes[:2])
    wait_until((tmp_path / "held").exists, first, second)
    cluster.nodes.pop(1).lose_power()
    result, _ = launching.finish_ranks([first, second])
    assert result.returncode == 0, result.stdout
    assert RunLog(tmp_path / "run").column("loss") == losses
    assert "world size was 2, and is now 1" in RunLog(tmp_path / "run").text


def test_doctor_examines_each_host(cluster, tmp_path):
    cluster.nodes.pop().lose_power()
    (tmp_path / "typed").write_bytes(b"# ours\r\nnode1\tslots=1\r\n\r\nnode2 slots = 2 # new\r\nnode3 slots=1\r\n")
    result = launching.finish(
        cluster.login.start(["dstrainer", "doctor", "--hostfile=typed", "--output_dir=local/run"])
    )
    assert result.returncode == 1, result.stdout
    for expected in (
        "FAIL  hostfile: typed, line 4: write",
        r"ok    node2: Python 3\..*deepspeed 0\.",
        "node2: no GPU, 2 slot",
        "node1: optimizer kernel",
        "FAIL  node3: not reached: ssh: .*\n +Make `ssh node3 true` work",
        r"local/run: on separate disks: node1 \| node2\n.*--checkpoint.mirror",
        "ok    all-reduce: 32 MiB among 2 host",
        "2 problem",
    ):
        assert re.search(expected, result.stdout), result.stdout
    assert not list(tmp_path.glob("disk-*/.doctor*"))
