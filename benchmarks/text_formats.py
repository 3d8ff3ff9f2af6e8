"""Peak memory and speed of reading chats from each file type, at two sizes. No tokenizer is involved.

python benchmarks/text_formats.py [--megabytes 20 200]
"""

import argparse
import csv
import json
import multiprocessing
import random
import re
import shutil
import tempfile
import time
from pathlib import Path

from dstrainer.data.text.file_types import read_records

_CHARS_PER_ROW = 2000


def write_files(folder: Path, megabytes: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    generator = random.Random(0)
    rows = []
    for _ in range(megabytes * 1_000_000 // _CHARS_PER_ROW):
        question = {"role": "user", "content": generator.randbytes(_CHARS_PER_ROW // 4).hex()}
        answer = {"role": "assistant", "content": generator.randbytes(_CHARS_PER_ROW // 4).hex()}
        rows.append({"messages": [question, answer]})

    (folder / "lines.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "one-line-array.json").write_text(json.dumps(rows))
    with (folder / "table.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["messages"])
        writer.writerows([json.dumps(row["messages"])] for row in rows)
    for suffix in ("gz", "zst"):
        with (folder / "lines.jsonl").open("rb") as plain, pa.output_stream(folder / f"lines.jsonl.{suffix}") as packed:
            shutil.copyfileobj(plain, packed)
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, folder / "one-row-group.parquet", row_group_size=len(rows))
    # `save_to_disk` writes batches of at most 1,000 rows.
    for name, batch_rows in (("batches.arrow", 1000), ("one-batch.arrow", len(rows))):
        with pa.ipc.new_stream(folder / name, table.schema) as stream:
            stream.write_table(table, max_chunksize=batch_rows)


def measure(path: Path) -> tuple[int, float, float]:
    """The rows, the seconds, and the process's peak resident megabytes."""
    start = time.process_time()
    rows = sum(1 for _ in read_records(path, pack=False))
    seconds = time.process_time() - start
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    assert peak is not None
    return rows, seconds, int(peak[1]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[20, 200])
    for megabytes in parser.parse_args().megabytes:
        # A fresh process for each file, so that each peak is its own.
        pool = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
        with tempfile.TemporaryDirectory() as folder, pool:
            pool.apply(write_files, (Path(folder), megabytes))
            for path in sorted(Path(folder).iterdir()):
                rows, seconds, peak = pool.apply(measure, (path,))
                print(f"{megabytes:4} MB  {path.name:24} {rows:7} rows  {seconds:5.1f} CPU s  peak {peak:4.0f} MB")


if __name__ == "__main__":
    main()
