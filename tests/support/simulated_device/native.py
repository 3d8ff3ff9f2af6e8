"""Build and load the C++ half of the device."""

import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import torch

SOURCES = Path(__file__).with_name("csrc")
TORCH = Path(torch.__file__).parent

Listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_bool)


def build():
    """The path of the library, which is compiled once for each version of the sources and of torch."""
    command = [
        os.environ.get("CXX", "g++"),
        *("-std=c++20", "-O1", "-shared", "-fPIC"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *("-isystem", str(TORCH / "include")),
        str(SOURCES / "library.cpp"),
        *(f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"),
    ]
    digest = hashlib.sha256(f"{torch.__version__} {torch.version.git_version}".encode())
    for source in [Path(__file__), *sorted(SOURCES.iterdir())]:
        digest.update(source.read_bytes())

    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "dstrainer-simulated-device")
    cache.mkdir(parents=True, exist_ok=True)
    path = cache / f"{digest.hexdigest()[:16]}.so"
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            # A build that is killed must not leave half a library under the final name.
            unfinished = path.with_suffix(".partial")
            subprocess.run([*command, "-o", unfinished], check=True)
            unfinished.replace(path)
    return path


@functools.cache
def library():
    loaded = ctypes.CDLL(str(build()))
    loaded.sim_start.argtypes = [Listener, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    loaded.sim_host_register.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    loaded.sim_host_unregister.argtypes = [ctypes.c_void_p]
    loaded.sim_manual_seed.argtypes = [ctypes.c_uint64]
    loaded.sim_initial_seed.restype = ctypes.c_uint64
    return loaded


def host_alias(tensor, *, is_write, is_collective=False):
    """A device tensor's bytes as a host tensor, for a kernel that runs on the current stream."""
    return torch.ops.simulated_device.host_alias(tensor.detach(), is_write, is_collective)
