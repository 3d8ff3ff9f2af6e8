"""A conversation with the probe on one host."""

import json
import os
import queue
import shlex
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

from dstrainer.distributed.hostfile import shell_preamble
from dstrainer.doctor.probe import PREFIX

SSH_FAILED = 255


class SshSession:
    """Through ssh, with the environment that launch/hostfile.sh carries; or on this host if `host` is None."""

    def __init__(self, host: str | None, output_dir: str, token: str, timeout: int) -> None:
        self.name = host or "this host"
        probe = [sys.executable, "-m", "dstrainer.doctor.probe", self.name, output_dir, token, str(timeout)]
        options = ["BatchMode=yes", f"ConnectTimeout={timeout}", f"ServerAliveInterval={timeout}"]
        ssh = ["ssh", *(f"-o{option}" for option in options), *shlex.split(os.environ.get("PDSH_SSH_ARGS_APPEND", ""))]
        preamble = f"{shell_preamble()}exec {shlex.join(probe)}" if host else ""
        self._process = subprocess.Popen(
            [*ssh, host, "bash", "-s"] if host else probe,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._answers: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._last_lines: deque[str] = deque(maxlen=2)
        threading.Thread(target=self._listen, daemon=True).start()
        if preamble:
            self.say(preamble)

    def say(self, line: str) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.write(os.fsencode(f"{line}\n"))
            self._process.stdin.flush()

    def answer(self, deadline: float) -> dict[str, Any] | None:
        """None if the probe has ended, or is silent until the deadline."""
        try:
            return self._answers.get(timeout=max(0.0, deadline - time.monotonic()))
        except queue.Empty:
            return None

    @property
    def status(self) -> int | None:
        return self._process.poll()

    @property
    def last_words(self) -> str:
        return " ".join(self._last_lines)[-400:] if self.status is not None else "no answer within --timeout"

    def close(self) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self._process.kill()

    def _listen(self) -> None:
        for raw in self._process.stdout or ():
            if (line := raw.decode(errors="replace").strip()).startswith(PREFIX):
                self._answers.put(json.loads(line.removeprefix(PREFIX)))
            elif line:
                self._last_lines.append(line)
        self._process.wait()
        self._answers.put(None)
