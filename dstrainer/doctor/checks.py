"""Run the probe on each host, and turn what it reports into findings."""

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

_LOW_BYTES = 4 * GIB
_SEE_PLAN = "`dstrainer plan` says what a run needs."


@dataclass(frozen=True)
class Finding:
    """One line of the doctor's output. The remedy is shown unless the verdict is `ok`."""

    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    text: str
    remedy: str = ""

    def __str__(self) -> str:
        remedy = f"\n      {self.remedy}" if self.verdict != "ok" else ""
        return f"{self.verdict:<5} {self.subject}: {self.text}{remedy}"


def check_hosts(hostfile: Hostfile | None, output_dir: str, port: int, timeout: int) -> Iterator[Finding]:
    """Check the hostfile's hosts, or this one alone, and yield each finding as soon as it is known."""
    if hostfile:
        yield from _check_launch(hostfile)
        if not shutil.which("ssh"):
            return
    slots: dict[Any, int] = {host.name: host.slots for host in hostfile.hosts} if hostfile else {None: 1}
    token = secrets.token_hex(8)
    reports: dict[SshSession, Report] = {}
    with ExitStack() as stack:
        sessions = {name: stack.enter_context(closing(SshSession(name, output_dir, token, timeout))) for name in slots}
        deadline = time.monotonic() + timeout
        for name, session in sessions.items():
            if report := session.receive(deadline):
                reports[session] = report
                first_report = next(iter(reports.values()))
                yield from check_host(session.name, slots[name], report, first_report)
            else:
                yield _explain_no_answer(session)
        if len(reports) > 1:
            yield _check_disk_sharing({session.name: report for session, report in reports.items()}, output_dir)
        if reports:
            yield _check_all_reduce(reports, port, timeout)


def _check_launch(hostfile: Hostfile) -> Iterator[Finding]:
    for objection in hostfile.deepspeed_objections:
        remedy = "`deepspeed --hostfile` fails on this. The scripts in launch/ take the file as it is."
        yield Finding("FAIL", "hostfile", objection, remedy)
    for program, package in (("ssh", "openssh-client"), ("pdsh", "pdsh")):
        if not shutil.which(program):
            remedy = f"Install {package}, or run launch/no_ssh.sh on each host."
            yield Finding("FAIL", "this host", f"{program} is not installed", remedy)


def _explain_no_answer(session: SshSession) -> Finding:
    if session.status in (None, SSH_FAILED):
        remedy = f"Make `ssh {session.name} true` work without a prompt (name, key, known_hosts), or remove its line."
        return Finding("FAIL", session.name, f"not reached: {session.failure_reason}", remedy)
    remedy = f"Each host needs this working folder, and dstrainer installed for {sys.executable}."
    return Finding("FAIL", session.name, f"dstrainer does not run: {session.failure_reason}", remedy)


def check_host(name: str, slots: int, report: Report, first: Report) -> Iterator[Finding]:
    """Check one host's report, by itself and against the first host's."""
    yield _check_versions(name, report["versions"], first["versions"])
    yield _check_gpus(name, slots, report["devices"], first_has_gpus=first["devices"] is not None)
    yield _check_kernel(name, report)
    yield _check_free(name, report["memory"], "memory")
    if "disk_error" in report:
        yield Finding("FAIL", name, f"cannot write to {report['disk_error']}", "Choose another --output_dir.")
    else:
        yield _check_free(name, report["free"], "disk")


def _check_versions(name: str, versions: dict[str, str], wanted: dict[str, str]) -> Finding:
    differing = [f"{package} {version}" for package, version in wanted.items() if versions[package] != version]
    listed = ", ".join(f"{package} {version}" for package, version in versions.items())
    remedy = f"Install what the first host has: {', '.join(differing)}."
    return Finding("FAIL" if differing else "ok", name, listed, remedy)


def _check_gpus(name: str, slots: int, gpus: int | None, *, first_has_gpus: bool) -> Finding:
    if gpus is None:
        remedy = "If it has GPUs, check nvidia-smi, and that torch is a CUDA build."
        return Finding("FAIL" if first_has_gpus else "note", name, f"no GPU, {slots} slot(s)", remedy)
    fits = slots <= gpus and first_has_gpus
    remedy = f"Give it at most slots={gpus}, and use only hosts with GPUs."
    return Finding("ok" if fits else "FAIL", name, f"{gpus} GPU(s), {slots} slot(s)", remedy)


def _check_kernel(name: str, report: Report) -> Finding:
    kernel = report.get("kernel")
    if kernel is None:
        return Finding("FAIL", name, "the optimizer's kernel does not run", report["kernel_error"])
    remedy = "This processor has no AVX2 or NEON, so offloaded steps are slower. Prefer another host."
    return Finding("note" if kernel == "portable" else "ok", name, f"optimizer kernel: {kernel}", remedy)


def _check_free(name: str, free_bytes: int, resource: str) -> Finding:
    text = f"{in_gib(free_bytes)} of free {resource}"
    return Finding("note" if free_bytes < _LOW_BYTES else "ok", name, text, _SEE_PLAN)


def _check_disk_sharing(reports: dict[str, Report], output_dir: str) -> Finding:
    disks: dict[str, list[str]] = {}
    for name, report in reports.items():
        disks.setdefault(report.get("disk", name), []).append(name)
    if len(disks) == 1:
        return Finding("ok", output_dir, "shared by all hosts")
    remedy = "That works, but a lost host takes its shards with it: set --checkpoint.mirror."
    groups = " | ".join(" ".join(hosts) for hosts in disks.values())
    return Finding("note", output_dir, f"on separate disks: {groups}", remedy)


def _check_all_reduce(reports: dict[SshSession, Report], port: int, timeout: int) -> Finding:
    address = os.environ.get("MASTER_ADDR") or next(iter(reports.values()))["address"]
    rendezvous = {"MASTER_ADDR": address, "MASTER_PORT": str(port), "WORLD_SIZE": str(len(reports)), "LOCAL_RANK": "0"}
    for rank, session in enumerate(reports):
        session.send(json.dumps(rendezvous | {"RANK": str(rank)}))
    deadline = time.monotonic() + timeout
    seconds = 0.0
    for session in reports:
        answer = session.receive(deadline)
        if not answer:
            remedy = (
                f"All hosts must reach {address}:{port} and each other on any port. Check the firewall, and export "
                "MASTER_ADDR, NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME for the network that joins them."
            )
            return Finding("FAIL", "all-reduce", f"failed on {session.name}: {session.failure_reason}", remedy)
        seconds = max(seconds, answer["seconds"])
    size = f"{ALL_REDUCE_BYTES >> 20} MiB among {len(reports)} host(s)"
    return Finding("ok", "all-reduce", f"{size} in {seconds:.3f} s, {ALL_REDUCE_BYTES / seconds / 1e9:.2f} GB/s")
