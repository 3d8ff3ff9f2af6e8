"""Start the probe on one host, and exchange lines with it."""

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
    """A running probe: through ssh, with the environment that launch/hostfile.sh carries, or here if `host` is None."""

    def __init__(self, host: str | None, output_dir: str, token: str, timeout: int) -> None:
        self.name = host or "this host"
        probe = [sys.executable, "-m", "dstrainer.doctor.probe", self.name, output_dir, token, str(timeout)]
        script = f"{shell_preamble()}exec {shlex.join(probe)}" if host else ""
        self._process = subprocess.Popen(
            _remote_shell(host, timeout) if host else probe,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._answers: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._last_lines: deque[str] = deque(maxlen=2)
        threading.Thread(target=self._read_output, daemon=True).start()
        if script:
            self.send(script)

    def send(self, line: str) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.write(os.fsencode(f"{line}\n"))
            self._process.stdin.flush()

    def receive(self, deadline: float) -> dict[str, Any] | None:
        """The probe's next answer, or None if it has ended or is silent until the deadline."""
        try:
            return self._answers.get(timeout=max(0.0, deadline - time.monotonic()))
        except queue.Empty:
            return None

    @property
    def status(self) -> int | None:
        """The exit status, or None while it runs."""
        return self._process.poll()

    @property
    def failure_reason(self) -> str:
        """Why no answer came: the probe's last output if it has ended."""
        if self.status is None:
            return "no answer within --timeout"
        return " ".join(self._last_lines)[-400:]

    def close(self) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self._process.kill()

    def _read_output(self) -> None:
        for raw in self._process.stdout or ():
            line = raw.decode(errors="replace").strip()
            if line.startswith(PREFIX):
                self._answers.put(json.loads(line.removeprefix(PREFIX)))
            elif line:
                self._last_lines.append(line)
        self._process.wait()
        self._answers.put(None)


def _remote_shell(host: str, timeout: int) -> list[str]:
    """The command for a bash on `host` that reads its script from stdin."""
    options = ["-oBatchMode=yes", f"-oConnectTimeout={timeout}", f"-oServerAliveInterval={timeout}"]
    user_options = shlex.split(os.environ.get("PDSH_SSH_ARGS_APPEND", ""))
    return ["ssh", *options, *user_options, host, "bash", "-s"]
