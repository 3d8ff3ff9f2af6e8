"""Compile DeepSpeed's ops, all at once. Arguments: a folder that gets a file for each success, and the builders."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from deepspeed.accelerator import get_accelerator
from deepspeed.ops.op_builder.builder import OpBuilder


def build(builder: OpBuilder, mark: Path) -> None:
    builder.load()
    mark.touch()


def main(folder: Path, names: list[str]) -> None:
    with ThreadPoolExecutor() as pool:
        builds = [pool.submit(build, get_accelerator().create_op_builder(name), folder / name) for name in names]
    for each in builds:
        each.result()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
