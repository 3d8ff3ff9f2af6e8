"""What `dstrainer inspect` says about a source."""

from collections import Counter
from typing import Any

from tqdm import tqdm

from dstrainer.checkpoint.source import Source
from dstrainer.tensors.info import of_networks
from dstrainer.utils.text import aligned


def describe(source: Source) -> dict[str, Any]:
    """A source's step, layout, size and networks, as JSON values."""
    return {
        "path": str(source.path),
        "format": source.format,
        "step": source.step,
        "world_size": source.world_size,
        "stage": source.stage,
        "samples_seen": source.run_state.samples_seen,
        "global_batch_size": source.run_state.global_batch_size,
        "ema": source.has_ema,
        "files": source.file_count(),
        "bytes": source.stored_bytes(),
        "unsaved_tensors": source.run_state.unsaved_tensors or None,
        "networks": {network: _describe_network(source, network) for network in source.networks},
    }


def _describe_network(source: Source, network: str) -> dict[str, Any]:
    tensors = of_networks(source.tensors, [network]).values()
    encodings: Counter[str] = Counter()
    for info in tensors:
        if info.encoding:
            encodings[info.encoding] += info.numel
    description: dict[str, Any] = {"tensors": len(tensors)}
    for role in ("trained", "frozen", "buffer"):
        description[role] = sum(info.numel for info in tensors if info.role == role)
    description["optimizer_state"] = dict(encodings)
    return description


def as_text(description: dict[str, Any]) -> str:
    """Format the result of `describe` as a table."""
    rows: dict[str, Any] = {}
    for key, value in description.items():
        if key in ("bytes", "networks") or value is None:
            continue
        if isinstance(value, bool):
            value = "yes" if value else "no"
        rows[key.replace("_", " ")] = value
    rows["size"] = tqdm.format_sizeof(description["bytes"], "B")
    for name, network in description["networks"].items():
        state = ", ".join(f"{encoding} for {count:,}" for encoding, count in network["optimizer_state"].items())
        rows[f"network {name}"] = (
            f"{network['trained']:,} trained, {network['frozen']:,} frozen and {network['buffer']:,} buffer values in "
            f"{network['tensors']} tensors; optimizer state: {state or 'none'}"
        )
    return aligned(rows)
