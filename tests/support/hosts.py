"""A cluster of namespaces. Each host has its own network, processes, name, sshd and /local disk."""

import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import launching
from cases import RunLog, train_here

SSHD = "/usr/sbin/sshd"
_OWN = ["--net", "--mount", "--uts", "--pid"]


def why_not():
    if os.geteuid():
        return "making network namespaces needs root"
    if missing := [name for name in ("ip", "pdsh", "ssh", "unshare", "nsenter", SSHD) if not shutil.which(name)]:
        return f"{', '.join(missing)} must be installed"
    trial = subprocess.run(["unshare", *_OWN, "--fork", "--mount-proc", "true"], capture_output=True, timeout=60)
    return "this kernel refuses namespaces" if trial.returncode else None


def wait_until(condition, *processes, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        for process in processes:
            assert process.poll() is None, launching.finish(process).stdout
        assert time.monotonic() < deadline
        time.sleep(0.05)


def losses_of_one_process(options, folder):
    train_here(options | {"output_dir": folder})
    return pytest.approx(RunLog(folder).column("loss"), abs=1e-4)


def _call(*command):
    subprocess.run([str(word) for word in command], check=True, timeout=60)


class Host:
    def __init__(self, folder, name, serves):
        self.name, self.disk, self._folder = name, folder / f"disk-{name}", folder
        self.disk.mkdir()
        ready = folder / f"ready-{name}"
        script = f"""
            hostname {name}; ip link set lo up
            mount --bind {folder}/hosts /etc/hosts; mount --bind {folder}/ssh_config /etc/ssh/ssh_config
            mount --bind {self.disk} {folder}/local
            mount -t tmpfs tmpfs /run; mount -t tmpfs tmpfs /dev/shm; mkdir /run/sshd
            {f"{SSHD} -f {folder}/sshd_config" if serves else ""}
            sleep infinity & : >{ready}; wait"""
        self._outer = subprocess.Popen(["unshare", *_OWN, "--kill-child", "--mount-proc", "bash", "-ec", script])
        wait_until(ready.exists, self._outer)
        (self.init,) = psutil.Process(self._outer.pid).children()
        self._idle = set(self.init.children())

    def ip(self, *words):
        _call("nsenter", "--target", self.init.pid, "--net", "ip", *words)

    def start(self, command, **env):
        """`pid_of` gives the command's own process."""
        enter = ["nsenter", "--target", self.init.pid, *_OWN, "env", "--chdir", self._folder]
        return launching.start([*enter, *command], **{"GLOO_SOCKET_IFNAME": "eth0"} | env)

    def processes(self):
        """The command lines of all that runs here, but for the host's own services."""
        found, space = [], Path(f"/proc/{self.init.pid}/ns/pid").readlink()
        for process in set(psutil.process_iter()) - self._idle - {self.init}:
            with suppress(OSError, psutil.Error):
                if Path(f"/proc/{process.pid}/ns/pid").readlink() == space and process.name() != "sshd":
                    found += [" ".join(process.cmdline())] * (process.status() != psutil.STATUS_ZOMBIE)
        return found

    def cut_off(self):
        self.ip("link", "set", "eth0", "down")

    def lose_power(self):
        """The link goes first, so that no peer is told."""
        self.cut_off()
        self.close()

    def close(self):
        with suppress(psutil.NoSuchProcess):
            self.init.kill()
        self._outer.wait(60)


def pid_of(started):
    return psutil.Process(started.pid).children()[0].pid


class Cluster:
    """`login` holds the switch, and is where the user types. Nothing is connected to this machine's own network."""

    def __init__(self, folder, count):
        self.folder, names = folder, [f"node{number}" for number in range(1, count + 1)]
        (folder / "local").mkdir()
        for key in ("host_key", "user_key"):
            _call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
        addresses = [f"10.77.0.{number} {name}" for number, name in enumerate(names, 1)]
        (folder / "hosts").write_text("\n".join(["127.0.0.1 localhost login", *addresses, ""]))
        (folder / "known_hosts").write_text(f"* {(folder / 'host_key.pub').read_text()}")
        (folder / "ssh_config").write_text(f"IdentityFile {folder}/user_key\nUserKnownHostsFile {folder}/known_hosts\n")
        (folder / "sshd_config").write_text(
            f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\nStrictModes no\nPidFile none\n"
            "PasswordAuthentication no\nUsePAM yes\nPrintLastLog no\n"
        )
        self.login = Host(folder, "login", serves=False)
        self.nodes = [Host(folder, name, serves=True) for name in names]
        self.login.ip("link", "add", "eth0", "up", "type", "bridge")
        self.login.ip("address", "add", "10.77.0.254/24", "dev", "eth0")
        for number, node in enumerate(self.nodes, 1):
            self.login.ip("link", "add", node.name, "type", "veth", "peer", "name", "eth0", "netns", node.init.pid)
            self.login.ip("link", "set", node.name, "up", "master", "eth0")
            node.ip("address", "add", f"10.77.0.{number}/24", "dev", "eth0")
            node.ip("link", "set", "eth0", "up")

    def hostfile(self, *slots):
        path = self.folder / "hostfile"
        path.write_text("".join(f"node{number} slots={count}\n" for number, count in enumerate(slots, 1)))
        return path

    def close(self):
        for host in (*self.nodes, self.login):
            host.close()
