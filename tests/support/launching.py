"""Start real ranks. Every launch has a timeout, and ends only the processes that it started."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SUPPORT = Path(__file__).parent
CHECKOUT = SUPPORT.parents[1]
FIXTURES = SUPPORT.with_name("fixtures")
# Some tests give their ranks a task or a callback that the test module itself defines.
TEST_FOLDERS = sorted({file.parent for file in SUPPORT.parent.rglob("test_*.py")})
BIN = Path(sys.executable).parent
TIMEOUT = 600

# What puts a Python program on each device: arguments for the interpreter, and variables.
DEVICE_ARGUMENTS = {"cpu": [], "sim": ["-m", "simulated_device"], "cuda": []}
DEVICE_VARIABLES = {
    "cpu": {},
    "sim": {},
    # cuBLAS repeats its bits only with a fixed workspace.
    "cuda": {"DS_ACCELERATOR": "cuda", "CUBLAS_WORKSPACE_CONFIG": ":16:8"},
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(**extra):
    return {
        **os.environ,
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(map(str, [SUPPORT, CHECKOUT, *TEST_FOLDERS])),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "DS_ACCELERATOR": "cpu",
        **extra,
    }


def start(command, *, cwd=None, **env):
    return subprocess.Popen(
        [str(word) for word in command],
        cwd=cwd,
        env=environment(**env),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process, timeout=TIMEOUT):
    """Wait for a started process. The result's `stdout` holds both of its streams."""
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(process.args, process.returncode, output)


def run(command, *, timeout=TIMEOUT, cwd=None, **env):
    return finish(start(command, cwd=cwd, **env), timeout)


def rank_variables(world_size):
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    sizes = {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(world_size)}
    return [{"RANK": str(rank), "LOCAL_RANK": str(rank), **rendezvous, **sizes} for rank in range(world_size)]


def start_ranks(world_size, arguments, *, device="cpu", **env):
    """One `python ARGUMENTS` for each rank, with the variables that a launcher sets but without its start-up time."""
    command = [sys.executable, *DEVICE_ARGUMENTS[device], *arguments]
    env = DEVICE_VARIABLES[device] | env
    return [start(command, **variables, **env) for variables in rank_variables(world_size)]


def finish_ranks(processes, timeout=TIMEOUT):
    # Each pipe needs a reader of its own, or one rank blocks on its output while another waits for it.
    with ThreadPoolExecutor(len(processes)) as pool:
        return list(pool.map(lambda process: finish(process, timeout), processes))


def run_ranks(world_size, arguments, *, timeout=TIMEOUT, device="cpu", **env):
    """Run the ranks to their end, and fail with their output unless all succeed. On "sim" a hazard is a failure."""
    results = finish_ranks(start_ranks(world_size, arguments, device=device, **env), timeout)
    assert all(result.returncode == 0 for result in results), "\n".join(result.stdout[-8000:] for result in results)
    return results
