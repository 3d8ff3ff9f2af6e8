"""Kill two-rank runs, and run the same command again. Ranks are forked from here, so that imports are paid once."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

from cases import words
from dstrainer.checkpoint import directory
from dstrainer.checkpoint.save import writer
from dstrainer.cli import main
from launching import free_port
from preloading import preload

# A rank, a function that it dies in, at which call, and whether before or after the call.
STAGES = {
    "before-the-first-file": (0, writer, "write_shard", 1, "before"),
    "between-files": (1, writer, "write_shard", 5, "after"),
    "inside-a-file": (0, writer, "write_shard", 6, "inside"),
    "linking-frozen-weights": (1, Path, "hardlink_to", 1, "after"),
    "before-flushing": (1, writer, "flush", 5, "before"),
    "before-the-index": (0, writer, "encode_index", 2, "after"),
    "before-the-commit": (0, directory.CheckpointDir, "commit", 2, "before"),
    "after-the-commit": (0, directory.CheckpointDir, "commit", 2, "after"),
    "while-pruning": (0, directory.shutil, "rmtree", 1, "before"),
    "while-exporting": (0, os, "fsync", None, "before"),
}
RANDOM_KILLS = 5


def arm(owner, name, call, when):
    original, calls = getattr(owner, name), []

    def deadly(*arguments, **keywords):
        calls.append(None)
        due = len(calls) == call if call else "export" in sys._getframe(2).f_code.co_filename
        if due and when != "before":
            original(*arguments, **keywords)
        if due and when == "inside":
            os.truncate(arguments[0], arguments[0].stat().st_size // 2)
        if due:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments, **keywords)

    setattr(owner, name, deadly)


def start(options, stage=None):
    port, pids = free_port(), []
    for rank in range(2):
        if pid := os.fork():
            pids.append(pid)
            continue
        signal.alarm(200)
        os.environ.update(
            RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
        )
        if stage and stage[0] == rank:
            arm(*stage[1:])
        os._exit(main(["train", *words(options)]))
    return pids


def wait(pids):
    """As a launcher does: when one rank is killed, so is the other."""
    statuses, pids = [], set(pids)
    while pids:
        pid, status = os.wait()
        pids.remove(pid)
        statuses.append(os.waitstatus_to_exitcode(status))
        for other in pids if statuses[-1] else ():
            os.kill(other, signal.SIGKILL)
    return statuses


def run_all(folder, options):
    results = {"unbroken": [wait(start(options | {"output_dir": folder / "unbroken"}))]}
    for name, stage in STAGES.items():
        command = options | {"output_dir": folder / name}
        results[name] = [wait(start(command, stage)), wait(start(command))]
    rng, command = random.Random(0), options | {"output_dir": folder / "random"}
    log = folder / "random" / "train.log"
    results["random"] = []
    for attempt in range(RANDOM_KILLS):
        pids, deadline = start(command), time.monotonic() + 200
        while (not log.exists() or log.read_text().count("INFO task") <= attempt) and time.monotonic() < deadline:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.15))
        os.kill(rng.choice(pids), signal.SIGKILL)
        results["random"].append(wait(pids))
    results["random"].append(wait(start(command)))
    return results


if __name__ == "__main__":
    preload()
    scratch = Path(sys.argv[1])
    (scratch / "results.json").write_text(json.dumps(run_all(scratch, json.loads(sys.argv[2]))))
