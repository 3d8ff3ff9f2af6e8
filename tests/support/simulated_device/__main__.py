"""Run a program on the simulated device, and fail if it causes a hazard.

python -m simulated_device SCRIPT [ARGUMENT ...]
python -m simulated_device -m MODULE [ARGUMENT ...]
"""

import runpy
import sys
from pathlib import Path

import simulated_device


def run(arguments):
    """The program's exit status, as `sys.exit` takes it."""
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            sys.path[0] = str(Path(arguments[0]).resolve().parent)
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as ending:
        return ending.code
    return 0


def list_hazards():
    simulated_device.drain()
    hazards = simulated_device.counters()["hazards"]
    for text, number in hazards.items():
        print(f"hazard on the simulated device ({number}x): {text}", file=sys.stderr)
    return hazards


def main(arguments):
    if arguments in ([], ["-m"]):
        return __doc__
    simulated_device.install()
    try:
        status = run(arguments)
    finally:
        # A hazard may well be why the program raised.
        hazards = list_hazards()
    return status or int(bool(hazards))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
