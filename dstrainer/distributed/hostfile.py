"""Hostfiles, and the environment that goes to their hosts. launch/hostfile.sh runs this module for both."""

import codecs
import os
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from dstrainer.errors import UserError
from dstrainer.utils.text_encoding import read_config_text

MAX_HOSTS = 1024
MAX_SLOTS = 1024

_ENTRY = re.compile(r"(?P<name>\S+)\s+slots\s*=\s*(?P<slots>[0-9]{1,9})(\s+max[-_]slots\s*=\s*[0-9]+)?", re.IGNORECASE)
# Nothing that ssh takes for an option, or pdsh for a list of hosts.
_NAME = re.compile(r"(\w[\w.-]*@)?\w[\w.-]*", re.ASCII)
# What DeepSpeed's launcher looks for at the start of each line.
_DEEPSPEED_ENTRY = re.compile(r"(\S+)\s+slots=\d")
# The environment variables that other hosts get from this one.
_CARRIED = re.compile(
    r"PATH|LD_LIBRARY_PATH|CUDA_HOME|USE_HUB_KERNELS|PYTHON\w+|(?i:https?_proxy|no_proxy)"
    r"|(DSTRAINER|DEEPSPEED|DS|TORCH|PYTORCH|NCCL|GLOO|UCX|FI|OMP|MKL|HF|TRANSFORMERS|TOKENIZERS|WANDB|AWS|FSSPEC)_\w+",
    re.ASCII,
)


@dataclass(frozen=True)
class Host:
    name: str
    slots: int
    line: int


@dataclass(frozen=True)
class Hostfile:
    hosts: list[Host]
    # What is plain enough here, but would stop DeepSpeed's launcher if it were given this very file.
    deepspeed_objections: list[str]


def read_hostfile(path: Path) -> Hostfile:
    """Parse and check a hostfile, whose lines read `node1 slots=8`."""
    lines = read_config_text(path, f"The hostfile {path}").split("\n")
    hosts: dict[str, Host] = {}
    objections = []
    if _is_utf16_or_has_bom(path):
        objections.append(
            f"{path}, line 1: the file is UTF-16 or starts with a byte order mark. Save it as plain UTF-8."
        )
    for number, line in enumerate(lines, 1):
        entry = line.partition("#")[0].strip()
        if not entry:
            continue
        where = f"{path}, line {number}"
        host = _parse_entry(entry, number, where)
        if earlier := hosts.get(host.name.lower()):
            raise UserError(f"{where}: {host.name} is on line {earlier.line} too. Give each host one line.")
        if len(hosts) == MAX_HOSTS:
            raise UserError(f"{where}: there are more than {MAX_HOSTS} hosts, which is all that DeepSpeed starts.")
        hosts[host.name.lower()] = host
        if not _DEEPSPEED_ENTRY.match(entry):
            objections.append(f"{where}: write {entry[:80]!r} as '{host.name} slots={host.slots}'.")
    if not hosts:
        raise UserError(f"The hostfile {path} names no host. Give each a line such as 'node1 slots=8'.")
    return Hostfile(list(hosts.values()), objections)


def _is_utf16_or_has_bom(path: Path) -> bool:
    # A pipe has been used up, and DeepSpeed would not take it for a hostfile anyway.
    if not path.is_file():
        return False
    head = path.read_bytes()[:4]
    return head.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head


def _parse_entry(entry: str, number: int, where: str) -> Host:
    found = _ENTRY.fullmatch(entry)
    if not found:
        raise UserError(f"{where}: {entry[:80]!r} is not a host and its number of GPUs. Write it as 'node1 slots=8'.")
    name = found["name"]
    slots = int(found["slots"])
    if not _NAME.fullmatch(name):
        raise UserError(
            f"{where}: {name[:80]!r} is not one host's name or IPv4 address. Give each host a line of its own, and "
            "put a port or an IPv6 address under a name in ~/.ssh/config."
        )
    if not 1 <= slots <= MAX_SLOTS:
        raise UserError(f"{where}: {name} has {slots} slots. Give it 1 to {MAX_SLOTS}, or put # before the line.")
    return Host(name, slots, number)


def shell_preamble() -> str:
    """Bash that gives another host this folder and the variables that matter. It holds secrets: send it on stdin."""
    asked = re.findall(r"[A-Za-z_]\w*", os.environ.get("DSTRAINER_CARRY", ""), re.ASCII)
    carried = {name: value for name, value in os.environ.items() if _CARRIED.fullmatch(name) or name in asked}
    lines = [f"export {name}={shlex.quote(value)}" for name, value in carried.items()]
    for folder in (Path.home(), Path.cwd()):
        lines += _deepspeed_exports(folder / os.environ.get("DS_ENV_FILE", ".deepspeed_env"))
    return "\n".join([*lines, f"cd {shlex.quote(str(Path.cwd()))} || exit 2", ""])


def _deepspeed_exports(path: Path) -> list[str]:
    """The variables of a .deepspeed_env file, if there is one, as lines of bash."""
    if not path.is_file():
        return []
    exports = []
    for number, line in enumerate(read_config_text(path, str(path)).split("\n"), 1):
        if found := re.fullmatch(r"\s*(?:export\s+)?([A-Za-z_]\w*)\s*=(.*)", line, re.ASCII):
            # In double quotes as DeepSpeed has it, so that PATH=$PATH:/opt/bin means the same.
            exports.append(f'export {found[1]}="{found[2].strip()}"')
        elif line.partition("#")[0].strip():
            raise UserError(f"{path}, line {number}: write it as NAME=value.")
    return exports


def main(words: list[str]) -> int:
    """With a hostfile, print it as DeepSpeed wants it; without, print the preamble."""
    try:
        if words:
            for host in read_hostfile(Path(words[0])).hosts:
                print(f"{host.name} slots={host.slots}")
        else:
            sys.stdout.buffer.write(os.fsencode(shell_preamble()))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0
