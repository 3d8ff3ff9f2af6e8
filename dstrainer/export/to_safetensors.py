"""Write any source as the safetensors files that `from_pretrained` loads, a megabyte at a time."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from dstrainer.checkpoint.conversion.lazy import LazyTensor, forget_assembled
from dstrainer.checkpoint.formats.hf_files import json_bytes
from dstrainer.checkpoint.formats.safetensors_header import header_bytes
from dstrainer.checkpoint.source import Source
from dstrainer.errors import UserError
from dstrainer.export.options import ExportOptions
from dstrainer.export.output_layout import DTYPE_NAMES, Plan, plan_network
from dstrainer.export.select_networks import choose_networks
from dstrainer.export.staging import inside, staged, write_files, write_stream
from dstrainer.tensors.raw_bytes import as_bytes

logger = logging.getLogger(__name__)

# Small enough to stay in the processor's cache between being joined, cast and written.
CHUNK_ELEMENTS = 2**18


def export_safetensors(source: Source, out: Path, options: ExportOptions, *, same_model: bool = False) -> None:
    """Write the whole model to `out`, or leave that as it was. With `same_model`, files beside old weights stay."""
    # Each with its subfolder.
    plans = [(network.subfolder, plan_network(network, options)) for network in choose_networks(source, options)]
    plans += [(subfolder, plan.for_diffusers) for subfolder, plan in plans if plan.for_diffusers]
    reader = _TensorReader(options)
    sizes = []
    protected = list(source.files())
    for _, plan in plans:
        sizes += [reader.nbytes(tensor) for tensor in plan.tensors.values()]
        protected += plan.needs
    staging_folder = staged(out, force=options.force, protected=protected, same_model=same_model)
    with staging_folder as staging, progress_bar(sum(sizes)) as progress:
        for subfolder, plan in plans:
            _write_network(inside(staging, subfolder), plan, reader, progress)
    forget_assembled()
    logger.info("Wrote %d tensors (%s) to %s", len(sizes), tqdm.format_sizeof(sum(sizes), "B"), out)


def write_one_file(path: Path, tensors: dict[str, LazyTensor], options: ExportOptions) -> None:
    """Write the tensors in the options' dtype, whatever their size."""
    reader = _TensorReader(options)
    with progress_bar(sum(map(reader.nbytes, tensors.values()))) as progress:
        write_stream(path, _shard_bytes(tensors, {"format": "pt"}, reader, progress))


def progress_bar(total_bytes: int) -> "tqdm[Any]":
    """A progress bar that is shown on a terminal only."""
    return tqdm(desc="Exporting", total=total_bytes, unit="B", unit_scale=True, leave=False, disable=None)


@dataclass(frozen=True)
class _TensorReader:
    """Reads tensors in the output's dtype."""

    options: ExportOptions

    def dtype(self, tensor: LazyTensor) -> torch.dtype:
        # Eight-bit floats are quantized weights, which mean nothing without their scales.
        is_plain_float = tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1
        return getattr(torch, DTYPE_NAMES[self.options.dtype]) if is_plain_float else tensor.dtype

    def nbytes(self, tensor: LazyTensor) -> int:
        return tensor.numel * self.dtype(tensor).itemsize

    def chunks(self, name: str, tensor: LazyTensor) -> Iterator[torch.Tensor]:
        """Yield the flattened tensor in chunks of the output's dtype. `name` is for messages."""
        for start in range(0, tensor.numel, CHUNK_ELEMENTS):
            exact = tensor.read(start, min(start + CHUNK_ELEMENTS, tensor.numel))
            chunk = exact.to(self.dtype(tensor)).contiguous()
            if chunk.dtype != exact.dtype:
                self._check_range(name, exact, chunk)
            yield chunk

    def _check_range(self, name: str, exact: torch.Tensor, rounded: torch.Tensor) -> None:
        """Refuse a cast that made a finite value infinite."""
        if all(extreme.isfinite() for extreme in rounded.aminmax()):
            return
        overflowed = exact[rounded.isinf() & exact.isfinite()]
        if len(overflowed):
            raise UserError(
                f"Tensor {name} holds {overflowed[0].item():g}, which overflows --dtype {self.options.dtype} "
                f"(at most {torch.finfo(rounded.dtype).max:g}). Choose a type with a wider range."
            )


def _write_network(folder: Path, plan: Plan, reader: _TensorReader, progress: "tqdm[Any]") -> None:
    shards = _split_into_shards(plan, reader)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        numbering = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        path = folder / f"{plan.stem}{numbering}.safetensors"
        # safetensors' own save_model notes ties in the same way.
        ties = {alias: name for alias, name in plan.ties.items() if name in shard}
        metadata = ties | plan.metadata | {"format": "pt"}
        write_stream(path, _shard_bytes(shard, metadata, reader, progress))
        weight_map |= dict.fromkeys(shard, path.name)
    write_files(folder, plan.files)
    if len(shards) > 1:
        total_size = sum(reader.nbytes(tensor) for tensor in plan.tensors.values())
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        write_files(folder, {f"{plan.stem}.safetensors.index.json": json_bytes(index)})


def _split_into_shards(plan: Plan, reader: _TensorReader) -> list[dict[str, LazyTensor]]:
    shards: list[dict[str, LazyTensor]] = [{}]
    limit = reader.options.max_shard_bytes
    filled = 0
    for name, tensor in plan.tensors.items():
        if plan.can_shard and shards[-1] and filled + reader.nbytes(tensor) > limit:
            shards.append({})
            filled = 0
        shards[-1][name] = tensor
        filled += reader.nbytes(tensor)
    return shards


def _shard_bytes(
    shard: dict[str, LazyTensor], metadata: dict[str, str], reader: _TensorReader, progress: "tqdm[Any]"
) -> Iterator[bytes | memoryview]:
    """Yield the bytes of one safetensors file."""
    # With the widest types first, every tensor is aligned.
    order = sorted(shard.items(), key=lambda item: -reader.dtype(item[1]).itemsize)
    yield header_bytes([(name, reader.dtype(tensor), tensor.shape) for name, tensor in order], metadata)
    for name, tensor in order:
        for chunk in reader.chunks(name, tensor):
            yield as_bytes(chunk)
            progress.update(chunk.nbytes)
