"""Write any source as the safetensors files that `from_pretrained` loads, a megabyte at a time."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from dstrainer.checkpoint.formats.hf_files import json_bytes
from dstrainer.checkpoint.formats.safetensors_header import header_bytes
from dstrainer.checkpoint.source import Source
from dstrainer.errors import UserError
from dstrainer.export.options import ExportOptions
from dstrainer.export.output_layout import DTYPE_NAMES, Plan, Recipe, plan_network
from dstrainer.export.select_networks import choose_networks
from dstrainer.export.staging import inside, staged, write_files, write_stream
from dstrainer.tensors.raw_bytes import as_bytes

log = logging.getLogger(__name__)

# Small enough to stay in the processor's cache between being joined, cast and written.
CHUNK_ELEMENTS = 2**18


def export_safetensors(source: Source, out: Path, options: ExportOptions, *, same_model: bool = False) -> None:
    """`out` gets the whole model, or is left as it was. With `same_model`, files beside its old weights stay."""
    plans = [(network.subfolder, plan_network(network, options)) for network in choose_networks(source, options)]
    plans += [(subfolder, plan.twin) for subfolder, plan in plans if plan.twin]
    values = _Values(source, options)
    sizes = [values.nbytes(recipe) for _, plan in plans for recipe in plan.tensors.values()]
    protected = [*source.files(), *(path for _, plan in plans for path in plan.needs)]
    staging_folder = staged(out, force=options.force, protected=protected, same_model=same_model)
    with staging_folder as staging, progress_bar(sum(sizes)) as progress:
        for subfolder, plan in plans:
            _write_network(inside(staging, subfolder), plan, values, progress)
    log.info("Wrote %d tensors (%s) to %s", len(sizes), tqdm.format_sizeof(sum(sizes), "B"), out)


def progress_bar(total_bytes: int) -> "tqdm[Any]":
    """Shown on a terminal only."""
    return tqdm(desc="Exporting", total=total_bytes, unit="B", unit_scale=True, leave=False, disable=None)


@dataclass(frozen=True)
class _Values:
    """Makes the output's tensors from the source's."""

    source: Source
    options: ExportOptions

    def shape(self, recipe: Recipe) -> tuple[int, ...]:
        return self.source.tensors[recipe.key].shape

    def dtype(self, recipe: Recipe) -> torch.dtype:
        stored = self.source.tensors[recipe.key].dtype
        # Eight-bit floats are quantized weights, which mean nothing without their scales.
        is_plain_float = stored.is_floating_point and stored.itemsize > 1
        return getattr(torch, DTYPE_NAMES[self.options.dtype]) if is_plain_float else stored

    def nbytes(self, recipe: Recipe) -> int:
        return self.source.tensors[recipe.key].numel * self.dtype(recipe).itemsize

    def chunks(self, name: str, recipe: Recipe) -> Iterator[torch.Tensor]:
        for exact in self._exact_chunks(recipe):
            chunk = exact.to(self.dtype(recipe)).contiguous()
            if chunk.dtype != exact.dtype:
                self._check_range(name, exact, chunk)
            yield chunk

    def _exact_chunks(self, recipe: Recipe) -> Iterator[torch.Tensor]:
        numel, ema = self.source.tensors[recipe.key].numel, self.options.weights == "ema"
        if recipe.update is None:
            for start in range(0, numel, CHUNK_ELEMENTS):
                yield self.source.read(recipe.key, start, min(start + CHUNK_ELEMENTS, numel), ema=ema)
            return
        left, right = recipe.update.factors(self.source, ema)
        start = 0
        for rows in left.split(max(1, CHUNK_ELEMENTS // right.shape[1])):
            update = (rows @ right).mul_(recipe.update.scale).view(-1)
            yield update.add_(self.source.read(recipe.key, start, start + len(update), ema=ema))
            start += len(update)

    def _check_range(self, name: str, exact: torch.Tensor, rounded: torch.Tensor) -> None:
        if all(extreme.isfinite() for extreme in rounded.aminmax()):
            return
        overflowed = exact[rounded.isinf() & exact.isfinite()]
        if len(overflowed):
            raise UserError(
                f"Tensor {name} holds {overflowed[0].item():g}, which overflows --dtype {self.options.dtype} "
                f"(at most {torch.finfo(rounded.dtype).max:g}). Choose a type with a wider range."
            )


def _write_network(folder: Path, plan: Plan, values: _Values, progress: "tqdm[Any]") -> None:
    shards = _split(plan, values)
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        numbering = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        path = folder / f"{plan.stem}{numbering}.safetensors"
        # safetensors' own save_model notes ties in the same way.
        metadata = (
            {alias: name for alias, name in plan.ties.items() if name in shard} | plan.metadata | {"format": "pt"}
        )
        write_stream(path, _shard_bytes(shard, metadata, values, progress))
        places |= dict.fromkeys(shard, path.name)
    write_files(folder, plan.files)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(map(values.nbytes, plan.tensors.values()))}, "weight_map": places}
        write_files(folder, {f"{plan.stem}.safetensors.index.json": json_bytes(index)})


def _split(plan: Plan, values: _Values) -> list[dict[str, Recipe]]:
    shards: list[dict[str, Recipe]] = [{}]
    limit, filled = values.options.max_shard_bytes, 0
    for name, recipe in plan.tensors.items():
        if plan.can_shard and shards[-1] and filled + values.nbytes(recipe) > limit:
            shards.append({})
            filled = 0
        shards[-1][name] = recipe
        filled += values.nbytes(recipe)
    return shards


def _shard_bytes(
    shard: dict[str, Recipe], metadata: dict[str, str], values: _Values, progress: "tqdm[Any]"
) -> Iterator[bytes | memoryview]:
    # With the widest types first, every tensor is aligned.
    order = sorted(shard.items(), key=lambda item: -values.dtype(item[1]).itemsize)
    yield header_bytes([(name, values.dtype(recipe), values.shape(recipe)) for name, recipe in order], metadata)
    for name, recipe in order:
        for chunk in values.chunks(name, recipe):
            yield as_bytes(chunk)
            progress.update(chunk.nbytes)
