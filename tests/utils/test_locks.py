"""A lock that a dead host has left does not block the run, and a live job's does."""

import errno
import fcntl
import os
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from filelock import FileLock, Timeout

import launching
from cases import RunLog, train_here, words
from dstrainer import UserError
from dstrainer.utils import folder_lock
from dstrainer.utils.disk_cache import cache_lock
from hosts import wait_until
from probes import probe
from toy_task import TOY

RUN = TOY | {"max_steps": 2}


@pytest.fixture(autouse=True)
def short_leases(monkeypatch):
    monkeypatch.setattr(folder_lock, "LEASE_SECONDS", 2.0)


@pytest.fixture(params=["NFSv3", "Lustre without flock"])
def leave_dead_hosts_lock(request, monkeypatch):
    """On NFS the server goes on holding it. Without flock it is a file, which names the host."""

    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    held = []

    def leave(folder):
        leave_dead_hosts_lease(folder / ".lease")
        if request.param == "NFSv3":
            held.append(FileLock(folder / ".lock", timeout=0).acquire())
            return
        monkeypatch.setattr(fcntl, "flock", unsupported)
        (folder / ".lock").write_text("4242\nanother-host\n")

    return leave


def leave_dead_hosts_lease(path):
    with folder_lock.lease(path) as lease:
        content = path.read_text().replace(lease.owner.hostname, "another-host")
    path.write_text(re.sub(r"pid=\d+", "pid=1", content))


@pytest.mark.filterwarnings("ignore:flock")
def test_a_restart_from_another_host_waits_for_the_lease_and_goes_on(tmp_path, leave_dead_hosts_lock, capfd):
    leave_dead_hosts_lock(tmp_path)
    assert train_here(RUN | {"output_dir": tmp_path}) == "finished"
    assert "is locked from another host" in capfd.readouterr().err
    assert not (tmp_path / ".lease").exists()


@pytest.mark.filterwarnings("ignore:flock")
def test_a_job_that_renews_its_lease_keeps_the_folder(tmp_path, leave_dead_hosts_lock):
    leave_dead_hosts_lock(tmp_path)
    done = threading.Event()

    def renew():
        while not done.wait(0.05):
            (tmp_path / ".lease").touch()

    threading.Thread(target=renew, daemon=True).start()
    try:
        with pytest.raises(UserError, match="Another job is running"):
            train_here(RUN | {"output_dir": tmp_path})
    finally:
        done.set()


def test_where_locks_hold_within_one_host_only_the_lease_decides(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_lock, "LEASE_SECONDS", 10.0)
    monkeypatch.setattr(fcntl, "flock", lambda *arguments: None)
    with folder_lock.folder_locked(tmp_path, pytest.fail), ThreadPoolExecutor(1) as other_job:
        assert isinstance(other_job.submit(folder_lock.folder_locked(tmp_path, None).__enter__).exception(), Timeout)
    leave_dead_hosts_lease(tmp_path / ".lease")
    with folder_lock.folder_locked(tmp_path, pytest.fail):
        assert "another-host" not in (tmp_path / ".lease").read_text()


def test_the_lease_is_renewed_again_after_an_outage_and_its_loss_still_noticed(tmp_path, monkeypatch):
    def away(*arguments, **keywords):
        raise OSError(errno.EIO, "Input/output error")

    taken, lease = threading.Event(), tmp_path / ".lease"
    with folder_lock.folder_locked(tmp_path, taken.set):
        with monkeypatch.context() as outage:
            outage.setattr(os, "utime", away)
            time.sleep(1.5 * folder_lock.LEASE_SECONDS)
        renewed = lease.stat().st_mtime_ns
        wait_until(lambda: lease.stat().st_mtime_ns > renewed, seconds=10)
        assert not taken.is_set()
        lease.write_text("another job's")
        assert taken.wait(10)


def test_a_lock_without_a_lease_is_an_earlier_releases_and_is_respected(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(Timeout), folder_lock.folder_locked(tmp_path, lambda: None):
        pass


def test_a_job_whose_folder_has_been_taken_ends(tmp_path):
    options = TOY | {"output_dir": tmp_path, "max_steps": 100_000, "callbacks": [probe("Pause", seconds=0.1)]}
    job = launching.start([sys.executable, "-m", "dstrainer", "train", *words(options)])
    wait_until((tmp_path / "metrics.jsonl").exists, job)
    (tmp_path / "successor").touch()
    (tmp_path / "successor").replace(tmp_path / ".lease")
    result = launching.finish(job, 60)
    assert result.returncode == 1 and "has lost its lock" in result.stdout
    assert RunLog(tmp_path).checkpoints == []


def test_a_caches_lock_lapses_too(tmp_path):
    leave_dead_hosts_lease(tmp_path / "entry.lease")
    with cache_lock(tmp_path / "entry"):
        assert "another-host" not in (tmp_path / "entry.lease").read_text()
