"""Encoded clips, prompts and sounds on disk: one safetensors file each, named by all that it depends on."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load, save

from dstrainer.errors import UserError
from dstrainer.tensors.raw_bytes import as_bytes
from dstrainer.utils.atomic_files import write_atomically

logger = logging.getLogger(__name__)

# Raise this whenever the same key would give another tensor.
FORMAT_VERSION = 1


def entry_name(*depends_on: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii((FORMAT_VERSION, *depends_on)).encode())


@dataclass(frozen=True)
class LatentCache:
    folder: Path

    def get(self, name: str) -> torch.Tensor | None:
        """The stored tensor, or None if the entry is missing or damaged."""
        try:
            stored = load(self._path(name).read_bytes())
            if torch.equal(stored["checksum"], _checksum(name, stored["value"])):
                return stored["value"]
        except FileNotFoundError:
            return None
        except (OSError, KeyError, SafetensorError):
            pass
        logger.warning("%s is damaged, and is encoded again.", self._path(name))
        return None

    def put(self, name: str, value: torch.Tensor) -> None:
        value = value.cpu().contiguous()
        try:
            write_atomically(self._path(name), save({"value": value, "checksum": _checksum(name, value)}))
        except OSError as error:
            raise UserError(f"--task.cache {self.folder} cannot be written to: {error.strerror}.") from None

    def _path(self, name: str) -> Path:
        return self.folder / name[:2] / f"{name}.safetensors"


def _checksum(name: str, value: torch.Tensor) -> torch.Tensor:
    digest = xxhash.xxh3_64(f"{name} {value.dtype} {tuple(value.shape)}".encode())
    digest.update(as_bytes(value))
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)
