"""Ranks that are forked from a server which has imported the libraries, since importing takes longer than training."""

import contextlib
import multiprocessing
import os
import runpy
import signal
import sys
import time
from multiprocessing import forkserver
from multiprocessing.connection import wait
from unittest import mock

from launching import TIMEOUT, environment, rank_variables

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["fork_server_imports"])


def forked_process(target, *arguments, daemon=False):
    """A process that has yet to be started."""
    # Python 3.11's server does not get this process's sys.path, and passes over a module that it cannot find.
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()
    return _CONTEXT.Process(target=target, args=arguments, daemon=daemon)


def run_forked_ranks(world_size, arguments, logs, *, timeout=TIMEOUT, **env):
    """As `python ARGUMENTS` on each rank. Fails with the output, which stays in `logs`, unless all succeed."""
    files = [logs / f"rank-{rank}.log" for rank in range(world_size)]
    ranks = [
        forked_process(_become_rank, list(map(str, arguments)), environment(**variables, **env), file)
        for variables, file in zip(rank_variables(world_size), files, strict=True)
    ]
    deadline = time.monotonic() + timeout
    try:
        for rank in ranks:
            rank.start()
        while (running := [rank.sentinel for rank in ranks if rank.is_alive()]) and time.monotonic() < deadline:
            if not wait(running, 5) and any(rank.exitcode for rank in ranks):
                break
        statuses = [rank.exitcode for rank in ranks]
    finally:
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError, TypeError):
                os.killpg(rank.pid, signal.SIGKILL)
    assert statuses == [0] * world_size, "\n".join([str(statuses), *(file.read_text()[-8000:] for file in files)])


def _become_rank(arguments, variables, log):
    os.setsid()
    os.environ.clear()
    os.environ.update(variables)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")
