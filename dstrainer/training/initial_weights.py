"""Keep what a 16-bit run would round away from its initial weights, for the masters and for the checkpoints."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import nn

from dstrainer.checkpoint.formats.native.shard_file import ShardReader, write_shard
from dstrainer.checkpoint.originals import ATTRIBUTE, Original, loses_bits
from dstrainer.checkpoint.ranged_file import LocalFile
from dstrainer.checkpoint.storage.disk_groups import DiskGroups
from dstrainer.checkpoint.transformers_originals import find_originals
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import TrainingError, UserError
from dstrainer.tensors.keys import tensor_key
from dstrainer.utils.text import abridged

logger = logging.getLogger(__name__)

_SPILL_NAME = ".initial-weights.safetensors"
_PEFT_COPY = re.compile(r"modules_to_save\.\w+")


class InitialWeights:
    """Finds out where each tensor's unrounded values can be read, and lists that by key in `originals`."""

    def __init__(self, precision: torch.dtype, folder: Path, disks: DiskGroups, world: HostGroup) -> None:
        self.originals: dict[str, Original] = {}
        self._precision = precision
        self._spill = folder / _SPILL_NAME
        self._disks = disks
        self._world = world

    def collect(self, networks: Mapping[str, nn.Module], *, is_fresh: bool) -> None:
        """Call on all ranks, before the networks are cast. A run that resumes has them in its checkpoint."""
        if self._precision == torch.float32:
            return
        tensors = {}
        for network, module in networks.items():
            for name, tensor in module.state_dict(keep_vars=True).items():
                if isinstance(tensor, torch.Tensor):
                    tensors[tensor_key(network, name)] = tensor
        # Reversed, so that a tied tensor ends up with its first key.
        first_keys = {tensor: key for key, tensor in reversed(tensors.items())}
        for key, tensor in tensors.items():
            # peft trains a copy of the module, and a parameter's copy lacks its attributes.
            loaded = tensors.get(_PEFT_COPY.sub("original_module", key), tensor)
            if hasattr(loaded, ATTRIBUTE):
                self.originals[key] = getattr(loaded, ATTRIBUTE)
        for model in _transformers_models(nn.ModuleDict(networks)):
            self._find_in_files(model, first_keys, is_fresh=is_fresh)
        if is_fresh:
            self._spill_wide_parameters(first_keys)

    def close(self) -> None:
        if self._disks.is_leader:
            with suppress(OSError):
                self._spill.unlink()

    def _find_in_files(self, model: nn.Module, keys: Mapping[torch.Tensor, str], *, is_fresh: bool) -> None:
        try:
            found = [(keys[tensor], original) for tensor, original in find_originals(model, self._precision)]
        except UserError as error:
            logger.warning("%s may start from rounded weights: %s", type(model).__name__, error)
            return
        lacking = []
        for key, original in found:
            if original:
                self.originals[key] = original
            else:
                lacking.append(key)
        if is_fresh and lacking:
            logger.warning("Not found in the model's files, and so left in 16 bits: %s.", abridged(lacking))

    def _spill_wide_parameters(self, keys: Mapping[torch.Tensor, str]) -> None:
        """Write the parameters that the task has built in a wider dtype to disk. Holding them would raise the peak."""
        wide = {}
        for tensor, key in keys.items():
            is_sharded = hasattr(tensor, "ds_id")
            if isinstance(tensor, nn.Parameter) and not is_sharded and loses_bits(tensor.dtype, self._precision):
                wide[key] = tensor.detach().reshape(-1)
        record = None
        with self._world.sharing_errors():
            if wide and self._disks.is_leader:
                self.close()
                if not all(tensor.is_cpu for tensor in wide.values()):
                    # They are read on a stream of their own.
                    torch.accelerator.synchronize()
                try:
                    record = write_shard(self._spill, wide)
                except OSError as error:
                    raise TrainingError(
                        f"Cannot write {self._spill}, which holds the unrounded initial weights: {error.strerror}."
                    ) from None
        record = self._world.all_gather(record)[self._disks.leader]
        if record:
            reader = ShardReader(LocalFile(self._spill), record)
            self.originals |= {key: Original(tensor.dtype, partial(reader.read, key)) for key, tensor in wide.items()}


def _transformers_models(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost ones. Looking at the class passes over peft's wrappers, which lend their model's attributes."""
    if hasattr(type(module), "base_model_prefix"):
        yield module
        return
    for child in module.children():
        yield from _transformers_models(child)


def warn_of_modules_not_in_fp32(networks: Mapping[str, nn.Module], precision: str) -> None:
    """Name the modules that transformers or diffusers would compute in fp32. DeepSpeed's flat buffer has one dtype."""
    for network, root in networks.items():
        listed: set[str] = set()
        for module in root.modules():
            is_transformers = hasattr(type(module), "base_model_prefix")
            listed.update(getattr(type(module), "_keep_in_fp32_modules_strict", None) or ())
            # transformers' shorter name is for fp16 alone.
            if precision == "fp16" or not is_transformers:
                listed.update(getattr(type(module), "_keep_in_fp32_modules", None) or ())
        narrow = [f".{name}." for name, parameter in root.named_parameters() if parameter.dtype != torch.float32]
        affected = sorted(each for each in listed if any(f".{each}." in name for name in narrow))
        if affected:
            logger.warning(
                "%s of %s compute in %s here, although their library keeps them in fp32. Their masters are fp32.",
                ", ".join(affected),
                network,
                precision,
            )
