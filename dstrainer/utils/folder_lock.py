"""Locks that a killed holder cannot leave stuck.

On NFSv3, and on Lustre without flock, a lock outlives a host that has died. A lease does not: its holder renews it
from a thread, and another process may take it once that has stopped.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, LeaseCompromise, SoftFileLease, Timeout

logger = logging.getLogger(__name__)

# All processes that share a folder must agree on it.
LEASE_SECONDS = 60.0
_RENEWALS_PER_LEASE = 30


def lease(path: Path, on_lost: Callable[[LeaseCompromise], None] | None = None) -> SoftFileLease:
    """A lease that is yet to be acquired. `on_lost` is called from its thread if it cannot be renewed."""
    interval = LEASE_SECONDS / _RENEWALS_PER_LEASE
    return SoftFileLease(path, lease_duration=LEASE_SECONDS, heartbeat_interval=interval, on_compromise=on_lost)


@contextmanager
def folder_locked(folder: Path, on_taken: Callable[[], None]) -> Iterator[None]:
    """Hold a folder against other jobs during the block.

    Raises Timeout if a live job holds it. `on_taken` is called from a thread if this job loses it. The lock decides
    at once where it works. The lease beside it tells whether the holder of a lock is still alive.
    """
    released = threading.Event()

    def on_lost(loss: LeaseCompromise) -> None:
        # A file server that is away has given the folder to nobody, but filelock renews no more.
        if loss.reason == "refresh-failed" and _renew_until(released, Path(loss.lock_file), loss.token):
            return
        on_taken()

    lock_file = folder / ".lock"
    lease_file = folder / ".lease"
    lock = FileLock(lock_file, timeout=0)
    own_lease = lease(lease_file, on_lost)
    try:
        try:
            lock.acquire()
        except Timeout:
            if not lease_file.exists() or _is_open_on_this_host(own_lease, lease_file):
                raise
            logger.warning("%s is locked from another host. Waiting up to %g s for it to lapse.", folder, LEASE_SECONDS)
            own_lease.acquire(timeout=1.2 * LEASE_SECONDS)
            lock_file.unlink(missing_ok=True)
            lock.acquire()
        else:
            _take_lease(own_lease, lease_file)
        yield
    finally:
        released.set()
        # Whatever is left behind, the next job clears away.
        with suppress(OSError):
            lock.release()
        with suppress(OSError):
            own_lease.release()


def _take_lease(own: SoftFileLease, path: Path) -> None:
    """Acquire the lease once the lock is held.

    Some mounts lock within one host only, so another host's lease is watched for a moment, and is taken only if it
    is not renewed.
    """
    with suppress(Timeout):
        own.acquire(timeout=0)
        return
    with suppress(FileNotFoundError):
        renewed = _last_renewal(path)
        time.sleep(2.5 * LEASE_SECONDS / _RENEWALS_PER_LEASE)
        if _last_renewal(path) == renewed:
            path.unlink()
    own.acquire(timeout=0)


def _last_renewal(path: Path) -> int:
    # Opening it makes NFS ask the server.
    with path.open("rb") as file:
        return os.fstat(file.fileno()).st_mtime_ns


def _renew_until(released: threading.Event, path: Path, token: str) -> bool:
    """Keep renewing a lease until `released` is set. Return False as soon as it no longer has that token."""
    while not released.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
        try:
            if token.encode() not in path.read_bytes():
                return False
            os.utime(path)
        except FileNotFoundError:
            return released.is_set()
        except OSError:
            continue
    return True


def _is_open_on_this_host(contender: SoftFileLease, path: Path) -> bool:
    """Whether a process on this host has the lease open. It is alive even if it is suspended and renews nothing."""
    with suppress(psutil.Error):
        owner = contender.owner
        if owner:
            open_files = psutil.Process(owner.pid).open_files()
            return any(Path(file.path) == path.resolve() for file in open_files)
    return False
