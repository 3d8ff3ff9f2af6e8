"""Tokenising chats: the time beside `datasets.map`, the memory from 20 to 200 MB, and how full the blocks are.

    python benchmarks/text_data.py [FORMAT ...]

Each measurement is a process of its own, with an empty cache. The exit status is 1 on a miss.
"""

import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQ_LEN = 1024
MEGABYTES = (20, 200)
MAX_GROWTH = 1.1
MIN_FILL = 0.95


def write_chats(path: Path, megabytes: int) -> None:
    """Chats of one to three exchanges, made of passages from Python's manual."""
    words = " ".join(topics.values()).split()
    rng = random.Random(0)

    def message(role: str, most: int) -> dict[str, str]:
        start = rng.randrange(len(words) - most)
        return {"role": role, "content": " ".join(words[start : start + rng.randint(3, most)])}

    with path.open("w") as file:
        while file.tell() < megabytes * 10**6:
            messages = []
            for _ in range(rng.randint(1, 3)):
                messages += [message("user", 30), message("assistant", 100)]
            print(json.dumps({"messages": messages}), file=file)


def convert(source: Path, suffix: str) -> Path:
    import datasets

    target = source.with_suffix(f".{suffix}")
    rows = datasets.Dataset.from_json(str(source), cache_dir=str(source.parent / "converted"))
    if suffix == "parquet":
        rows.to_parquet(target)
    elif suffix == "json":
        target.write_text(json.dumps(rows.to_list()))
    else:
        rows.save_to_disk(target)
    return target


def ours(path: Path) -> dict[str, Any]:
    from dstrainer.tasks import CausalLM

    task = CausalLM(MODEL, str(path), seq_len=SEQ_LEN)
    task.training_tokenizer()
    started = time.perf_counter()
    data = task.train_data()
    seconds = time.perf_counter() - started
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    peak = max(usage.ru_maxrss for usage in usages) / 1024
    return {
        "seconds": seconds,
        "peak": peak,
        "fill": data.token_count / len(data) / SEQ_LEN,
        "digest": data.fingerprint,
    }


def peer(path: Path) -> float:
    """What TRL does, without a loss mask or packing."""
    import datasets
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    started = time.perf_counter()
    rows = datasets.Dataset.from_json(str(path), cache_dir=str(path.parent / "peer"))
    rows.map(lambda row: tokenizer.apply_chat_template(row["messages"]), num_proc=len(os.sched_getaffinity(0)))
    return time.perf_counter() - started


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> bool:
    formats = sys.argv[1:] or ["jsonl", "json", "parquet", "arrow"]
    results = {}
    for megabytes in MEGABYTES:
        with tempfile.TemporaryDirectory() as folder:
            os.environ |= {"DSTRAINER_CACHE": folder, "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
            source = Path(folder, "chats.jsonl")
            write_chats(source, megabytes)
            print(f"{megabytes} MB, datasets.map: {alone(peer, source):.0f} s", flush=True)
            for suffix in formats:
                path = source if suffix == "jsonl" else alone(convert, source, suffix)
                result = results[megabytes, suffix] = alone(ours, path)
                figures = "{seconds:.0f} s, {peak:.0f} MiB in the largest process, blocks {fill:.1%} full"
                print(f"{megabytes} MB, {suffix}: {figures.format(**result)}", flush=True)
    small, large = MEGABYTES
    is_flat = all(results[large, each]["peak"] <= MAX_GROWTH * results[small, each]["peak"] for each in formats)
    are_full = all(result["fill"] >= MIN_FILL for result in results.values())
    are_alike = len({result["digest"] for result in results.values()}) == len(MEGABYTES)
    print(f"flat memory: {is_flat}; full blocks: {are_full}; the same samples from every format: {are_alike}")
    return not (is_flat and are_full and are_alike)


if __name__ == "__main__":
    sys.exit(main())
