"""Under Slurm and OpenMPI, and with the settings that clusters bring."""

import shutil
import sys
from contextlib import closing
from datetime import timedelta

import pytest

import launching
import slurm
from cases import RunLog, words
from dstrainer import UserError
from dstrainer.distributed.hostfile import shell_preamble
from dstrainer.distributed.launcher import Placement
from dstrainer.distributed.rendezvous import collective_timeout
from hosts import Cluster, losses_of_one_process, wait_until, why_not
from probes import probe
from toy_task import TOY

needs_hosts = pytest.mark.skipif(bool(why_not()), reason=str(why_not()))
needs_mpi = pytest.mark.skipif(not shutil.which("ompi_info"), reason="needs OpenMPI")
needs_slurm = pytest.mark.skipif(not slurm.is_installed(), reason="needs Slurm and munge")

LAUNCH = launching.CHECKOUT / "launch"
RUN = TOY | {"max_steps": 4, "optimizer.name": "adamw", "output_dir": "run"}
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


WATCHED = RUN | {"callbacks": [probe("Surroundings")]}


@pytest.fixture(scope="module")
def losses(tmp_path_factory):
    return losses_of_one_process(RUN, tmp_path_factory.mktemp("one-process"))


@pytest.fixture
def cluster(tmp_path):
    with closing(Cluster(tmp_path, 2)) as cluster:
        yield cluster


def assert_ran_on_two_ranks(folder, losses):
    run = RunLog(folder / "run")
    assert "on 2 cpu rank(s)" in run.text and run.column("loss") == losses
    return run


@needs_hosts
@needs_mpi
def test_mpirun_on_one_host_needs_no_variables(cluster, tmp_path, losses):
    command = ["mpirun", "-n", 2, "--oversubscribe", "dstrainer", "train", *words(RUN)]
    result = launching.finish(cluster.nodes[0].start(command, **AS_ROOT))
    assert result.returncode == 0, result.stdout
    assert_ran_on_two_ranks(tmp_path, losses)


@needs_hosts
@needs_mpi
def test_deepspeeds_openmpi_launcher_across_hosts(cluster, tmp_path, losses):
    carried = launching.environment(GLOO_SOCKET_IFNAME="eth0", MASTER_ADDR="node1")
    names = ("PATH", "GLOO_SOCKET_IFNAME", "DS_ACCELERATOR", "OMP_NUM_THREADS", "MASTER_ADDR")
    (tmp_path / ".deepspeed_env").write_text("".join(f"{name}={carried[name]}\n" for name in names))
    command = [
        "deepspeed",
        "--launcher=openmpi",
        "--hostfile",
        cluster.hostfile(1, 1),
        "--module",
        "dstrainer",
        "train",
    ]
    result = launching.finish(cluster.nodes[0].start([*command, *words(RUN)], **AS_ROOT))
    assert result.returncode == 0, result.stdout
    assert_ran_on_two_ranks(tmp_path, losses)


def test_mpi_on_several_hosts_without_an_address_gets_the_remedy(tmp_path):
    place = {"RANK": "0", "SIZE": "2", "LOCAL_RANK": "0", "LOCAL_SIZE": "1"}
    variables = {f"OMPI_COMM_WORLD_{name}": value for name, value in place.items()}
    result = launching.run([sys.executable, "-m", "dstrainer", "train", *words(RUN)], cwd=tmp_path, **variables)
    assert result.returncode == 2 and "mpirun's -x MASTER_ADDR=HOST" in result.stdout, result.stdout


def test_mpis_variables_come_before_those_of_the_step_that_started_its_daemons(monkeypatch):
    variables = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": 1, "SLURM_LOCALID": 0}
    variables |= {"PMI_RANK": 11, "PMI_SIZE": 16, "MPI_LOCALRANKID": 3, "MPI_LOCALNRANKS": 8}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert Placement.from_environment() == Placement(11, 16, 3, 8)


@needs_hosts
@needs_slurm
def test_the_slurm_script_saves_at_the_signal_and_is_requeued(cluster, tmp_path):
    scheduler, run = slurm.Slurm(cluster.nodes[0], tmp_path), RunLog(tmp_path / "run")
    options = WATCHED | {"max_steps": 30, "callbacks": [*WATCHED["callbacks"], probe("Pause", seconds=0.2)]}
    job = scheduler.run(
        "sbatch", "--parsable", "--ntasks=2", "--overcommit", LAUNCH / "slurm.sh", *words(options)
    ).strip()
    wait_until(lambda: (run.folder / "metrics.jsonl").exists() and run.records)
    # What Slurm does ten minutes before the time limit.
    scheduler.run("scancel", "--batch", "--signal=USR1", job)
    wait_until(lambda: "Finished at step 30" in run.text)
    assert "by SIGUSR1 to rank" in run.text and "Resumed from" in run.text and "on 2 cpu rank(s)" in run.text
    assert run.steps_with("loss") == list(range(1, 31))
    assert "Restarts=1" in scheduler.run("scontrol", "show", "job", job)


@needs_hosts
@needs_slurm
def test_deepspeeds_slurm_launcher_takes_the_commands_path(cluster, tmp_path, losses):
    scheduler = slurm.Slurm(cluster.nodes[0], tmp_path)
    launcher = ["deepspeed", "--launcher=slurm", "--launcher_args=--overcommit", "--force_multi"]
    scheduler.run(*launcher, "--hostfile", cluster.hostfile(2), launching.BIN / "dstrainer", "train", *words(RUN))
    assert_ran_on_two_ranks(tmp_path, losses)


def test_a_rank_that_is_bound_to_cpus_of_its_own_keeps_them_all(tmp_path):
    """Two cores cannot be divided so, and the ranks are told of six each."""
    program = (
        "import os, sys, torch; rank = int(os.environ['RANK']); torch.set_num_threads(6);"
        "os.sched_getaffinity = lambda pid: set(range(6 * rank, 6 * rank + 6));"
        "from dstrainer.zero.accelerator import join_job; join_job(); print('threads', torch.get_num_threads());"
        "torch.distributed.barrier(); torch.distributed.destroy_process_group()"
    )
    from dstrainer.distributed.cpu_affinity import cpu_quotas

    expected = max(1, int(min([6, *(quota / 2 for quota in cpu_quotas().values())])))
    for result in launching.run_ranks(2, ["-c", program], OMP_NUM_THREADS=""):
        assert f"threads {expected}\n" in result.stdout


@needs_hosts
@pytest.mark.parametrize("script", ["hostfile.sh", "no_ssh.sh"])
def test_the_scripts_keep_the_chosen_gpus_and_the_timeout(cluster, tmp_path, script):
    hostfile, variables = cluster.hostfile(1, 1), {"CUDA_VISIBLE_DEVICES": "5,3", "DEEPSPEED_TIMEOUT": "47"}
    if script == "hostfile.sh":
        started = [cluster.login.start([LAUNCH / script, hostfile, *words(WATCHED)], **variables)]
    else:
        commands = [[LAUNCH / script, hostfile, rank, *words(WATCHED)] for rank in range(2)]
        started = [node.start(command, **variables) for node, command in zip(cluster.nodes, commands, strict=True)]
    for result in launching.finish_ranks(started):
        assert result.returncode == 0, result.stdout
    run = RunLog(tmp_path / "run")
    assert (run.column("gpus")[0], run.column("minutes")[0]) == (["5,3", "5,3"], [47, 47])


def test_the_timeout_is_30_minutes_and_is_checked(tmp_path, monkeypatch):
    assert collective_timeout() == timedelta(minutes=30)
    monkeypatch.setenv("DEEPSPEED_TIMEOUT", "0")
    assert "export DEEPSPEED_TIMEOUT=0" in shell_preamble()
    with pytest.raises(UserError, match="DEEPSPEED_TIMEOUT is '0'"):
        collective_timeout()


@pytest.mark.parametrize(("action", "steps"), [("STOP", [1, 2]), ("SIGTERM", [1, 2, 3, 4])])
def test_torchrun_restarts_after_a_signal_and_not_after_a_stop(tmp_path, action, steps):
    launcher = ["torchrun", "--max-restarts=1", "--master_addr=127.0.0.1", f"--master_port={launching.free_port()}"]
    options = RUN | {"callbacks": [probe("At", step=2, action=action)]}
    result = launching.run([*launcher, "-m", "dstrainer", "train", *words(options)], cwd=tmp_path)
    assert result.returncode == 0 and RunLog(tmp_path / "run").steps_with("loss") == steps, result.stdout
