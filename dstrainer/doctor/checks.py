"""Judge what the hosts report."""

import json
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, Literal

from dstrainer.distributed.hostfile import Hostfile
from dstrainer.doctor.probe import ALL_REDUCE_BYTES
from dstrainer.doctor.ssh_session import SSH_FAILED, SshSession
from dstrainer.utils.sizes import GIB, in_gib

Report = dict[str, Any]

_LITTLE = 4 * GIB
_PLAN = "`dstrainer plan` says what a run needs."


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    text: str
    remedy: str = ""

    def __str__(self) -> str:
        remedy = f"\n      {self.remedy}" if self.verdict != "ok" else ""
        return f"{self.verdict:<5} {self.subject}: {self.text}{remedy}"


def examine(hostfile: Hostfile | None, output_dir: str, port: int, timeout: int) -> Iterator[Finding]:
    if hostfile:
        yield from _of_launching(hostfile)
        if not shutil.which("ssh"):
            return
    slots: dict[Any, int] = {host.name: host.slots for host in hostfile.hosts} if hostfile else {None: 1}
    token, reports = secrets.token_hex(8), {}
    with ExitStack() as stack:
        visits = {name: stack.enter_context(closing(SshSession(name, output_dir, token, timeout))) for name in slots}
        deadline = time.monotonic() + timeout
        for name, visit in visits.items():
            if report := visit.answer(deadline):
                reports[visit] = report
                yield from of_host(visit.name, slots[name], report, next(iter(reports.values())))
            else:
                yield _of_silence(visit)
        if len(reports) > 1:
            yield _of_sharing({visit.name: report for visit, report in reports.items()}, output_dir)
        if reports:
            yield _of_all_reduce(reports, port, timeout)


def _of_launching(hostfile: Hostfile) -> Iterator[Finding]:
    for objection in hostfile.deepspeed_objections:
        remedy = "`deepspeed --hostfile` fails on this. The scripts in launch/ take the file as it is."
        yield Finding("FAIL", "hostfile", objection, remedy)
    for program, package in (("ssh", "openssh-client"), ("pdsh", "pdsh")):
        if not shutil.which(program):
            remedy = f"Install {package}, or run launch/no_ssh.sh on each host."
            yield Finding("FAIL", "this host", f"{program} is not installed", remedy)


def _of_silence(visit: SshSession) -> Finding:
    if visit.status in (None, SSH_FAILED):
        remedy = f"Make `ssh {visit.name} true` work without a prompt (name, key, known_hosts), or remove its line."
        return Finding("FAIL", visit.name, f"not reached: {visit.last_words}", remedy)
    remedy = f"Each host needs this working folder, and dstrainer installed for {sys.executable}."
    return Finding("FAIL", visit.name, f"dstrainer does not run: {visit.last_words}", remedy)


def of_host(name: str, slots: int, report: Report, first: Report) -> Iterator[Finding]:
    versions, devices, kernel = report["versions"], report["devices"], report.get("kernel")
    others = [f"{package} {version}" for package, version in first["versions"].items() if versions[package] != version]
    listed = ", ".join(f"{package} {version}" for package, version in versions.items())
    yield Finding("FAIL" if others else "ok", name, listed, f"Install what the first host has: {', '.join(others)}.")
    if devices is None:
        remedy = "If it has GPUs, check nvidia-smi, and that torch is a CUDA build."
        yield Finding("note" if first["devices"] is None else "FAIL", name, f"no GPU, {slots} slot(s)", remedy)
    else:
        fits = slots <= devices and first["devices"] is not None
        remedy = f"Give it at most slots={devices}, and use only hosts with GPUs."
        yield Finding("ok" if fits else "FAIL", name, f"{devices} GPU(s), {slots} slot(s)", remedy)
    if kernel is None:
        yield Finding("FAIL", name, "the optimizer's kernel does not run", report["kernel_error"])
    else:
        remedy = "This processor has no AVX2 or NEON, so offloaded steps are slower. Prefer another host."
        yield Finding("note" if kernel == "portable" else "ok", name, f"optimizer kernel: {kernel}", remedy)
    yield Finding(
        "note" if report["memory"] < _LITTLE else "ok", name, f"{in_gib(report['memory'])} of free memory", _PLAN
    )
    if "disk_error" in report:
        yield Finding("FAIL", name, f"cannot write to {report['disk_error']}", "Choose another --output_dir.")
    else:
        yield Finding(
            "note" if report["free"] < _LITTLE else "ok", name, f"{in_gib(report['free'])} of free disk", _PLAN
        )


def _of_sharing(reports: dict[str, Report], output_dir: str) -> Finding:
    disks: dict[str, list[str]] = {}
    for name, report in reports.items():
        disks.setdefault(report.get("disk", name), []).append(name)
    if len(disks) == 1:
        return Finding("ok", output_dir, "shared by all hosts")
    remedy = "That works, but a lost host takes its shards with it: set --checkpoint.mirror."
    return Finding("note", output_dir, f"on separate disks: {' | '.join(map(' '.join, disks.values()))}", remedy)


def _of_all_reduce(reports: dict[SshSession, Report], port: int, timeout: int) -> Finding:
    address = os.environ.get("MASTER_ADDR") or next(iter(reports.values()))["address"]
    meeting = {"MASTER_ADDR": address, "MASTER_PORT": str(port), "WORLD_SIZE": str(len(reports)), "LOCAL_RANK": "0"}
    for rank, visit in enumerate(reports):
        visit.say(json.dumps(meeting | {"RANK": str(rank)}))
    deadline, seconds = time.monotonic() + timeout, 0.0
    for visit in reports:
        if not (answer := visit.answer(deadline)):
            remedy = (
                f"All hosts must reach {address}:{port} and each other on any port. Check the firewall, and export "
                "MASTER_ADDR, NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME for the network that joins them."
            )
            return Finding("FAIL", "all-reduce", f"failed on {visit.name}: {visit.last_words}", remedy)
        seconds = max(seconds, answer["seconds"])
    size = f"{ALL_REDUCE_BYTES >> 20} MiB among {len(reports)} host(s)"
    return Finding("ok", "all-reduce", f"{size} in {seconds:.3f} s, {ALL_REDUCE_BYTES / seconds / 1e9:.2f} GB/s")
