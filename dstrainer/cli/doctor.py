"""Check this host, or those of a hostfile, and say how to mend what would stop a run."""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from dstrainer.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--hostfile", type=str | None, help="Check these hosts, through ssh.")
    parser.add_argument("--output_dir", type=str, default=".", help="The run's folder, whose disks are checked.")
    parser.add_argument("--master_port", type=int, default=29500, help="The port on the first host for the all-reduce.")
    parser.add_argument("--timeout", type=int, default=120, help="Seconds that a host has for each answer.")


def run(arguments: Namespace) -> int:
    from dstrainer.distributed.hostfile import read_hostfile
    from dstrainer.doctor.checks import check_hosts

    if (arguments.timeout or 0) < 1 or not 0 < (arguments.master_port or 0) < 2**16:
        raise UserError("--timeout must be at least 1, and --master_port from 1 to 65535.")
    hostfile = read_hostfile(Path(arguments.hostfile).expanduser()) if arguments.hostfile else None
    failures = 0
    for finding in check_hosts(hostfile, arguments.output_dir or ".", arguments.master_port, arguments.timeout):
        print(finding, flush=True)
        if finding.verdict == "FAIL":
            failures += 1
    print(f"{failures} problem(s) would stop a run." if failures else "Nothing here would stop a run.")
    return 1 if failures else 0
