"""Run the device tests and the offload benchmarks on one GPU, and write one report. It needs no network.

The exit status is 1 if a test or one of dstrainer's own runs fails or a target is missed, and 2 if the check cannot
start.
"""

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

from . import SetupError
from .benchmark import run_benchmark
from .device_tests import TEST_FILES, run_device_tests
from .features import FEATURES, run_feature
from .report import Report
from .workloads import BENCHMARKS, GIB
from .workspace import Workspace

PARTS = (*TEST_FILES, *BENCHMARKS, *FEATURES)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("launch/gpu_check.sh", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all, in that order")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("runs/gpu-check"),
        metavar="DIR",
        help="the report's folder, where earlier parts' results are kept; %(default)s",
    )
    parser.add_argument("--simulated", action="store_true", help="rehearse on the simulated device, at a tiny size")
    parser.add_argument("--minutes", type=float, default=7.5, help="each part's deadline; %(default)s")
    parser.add_argument("--host_memory", type=float, metavar="GIB", help="let no run take more host memory than this")
    parser.add_argument(
        "--offload_dir",
        type=lambda text: Path(text).absolute(),
        metavar="DIR",
        help="a folder on the drive that the part nvme measures; by default a temporary one",
    )
    arguments = parser.parse_args()
    for part in arguments.parts:
        if part not in PARTS:
            parser.error(f"there is no part {part!r}; choose from {', '.join(PARTS)}")
    for option in ("minutes", "host_memory"):
        value = getattr(arguments, option)
        if value is not None and not 0 < value < float("inf"):
            parser.error(f"--{option} must be a positive number")
    return arguments


def run_parts(arguments: argparse.Namespace, scratch: Path) -> bool:
    """Return whether all passed. The first part's deadline covers the setup too."""
    started = time.monotonic()
    seconds = 60 * arguments.minutes
    names = arguments.parts or PARTS
    report = Report(arguments.out, arguments.simulated)
    workspace = Workspace(scratch, report.log_file, arguments.simulated, arguments.offload_dir)
    workspace.prepare(started + seconds, with_tests=any(name in TEST_FILES for name in names))
    if arguments.host_memory:
        workspace.host_bytes = min(workspace.host_bytes, int(arguments.host_memory * GIB))

    passed = True
    for name in names:
        print(f"Part {name}")
        part = report.start_part(name, workspace.description)
        if name in TEST_FILES:
            run_device_tests(workspace, name, part, started + seconds)
        elif name in FEATURES:
            run_feature(workspace, name, part, started + seconds, report.write)
        else:
            run_benchmark(workspace, name, part, started + seconds, report.write)
        part.seconds = time.monotonic() - started
        report.write()
        print(f"Part {name}: {part.verdict} in {part.seconds:.0f} s")
        passed = passed and not part.failed
        started = time.monotonic()
    print(f"The report is {report.markdown_file}")
    return passed


def main() -> int:
    arguments = parse_arguments()
    # Leave through the `finally` blocks, which end the children and remove the scratch folder.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
            return 0 if run_parts(arguments, Path(scratch)) else 1
    except SetupError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
