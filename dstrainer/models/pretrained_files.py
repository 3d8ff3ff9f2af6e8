"""Find the parts of a model, in a folder or on the hub, without loading them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError

from dstrainer.checkpoint.formats.hf_files import CONFIG, parse_object, read_small_file
from dstrainer.checkpoint.formats.plain_weights import open_weights
from dstrainer.checkpoint.originals import Original
from dstrainer.checkpoint.source import Source
from dstrainer.errors import UserError
from dstrainer.tensors.keys import split_key
from dstrainer.tensors.raw_bytes import as_bytes

PIPELINE_INDEX = "model_index.json"
_STEM = "(diffusion_pytorch_model|model)"
_DIGESTED_ELEMENTS = 1 << 14


class Weights:
    """The tensors of some safetensors files, read one at a time."""

    def __init__(self, files: list[Path]) -> None:
        sources = filter(None, map(open_weights, files))
        self._places: dict[str, tuple[Source, str]] = {
            split_key(key)[1]: (source, key) for source in sources for key in source.tensors
        }
        self.shapes = {name: source.tensors[key].shape for name, (source, key) in self._places.items()}

    def read(self, name: str) -> torch.Tensor:
        source, key = self._places[name]
        return source.read(key, 0, source.tensors[key].numel).view(self.shapes[name])

    def original(self, name: str) -> Original:
        return Original.in_source(*self._places[name])

    def digest(self) -> str:
        """From the start of every tensor, so that it takes no gigabytes and does not depend on the sharding."""
        digest = xxhash.xxh3_64()
        for name, (source, key) in sorted(self._places.items()):
            digest.update(f"{name}{self.shapes[name]}".encode())
            digest.update(as_bytes(source.read(key, 0, min(source.tensors[key].numel, _DIGESTED_ELEMENTS))))
        return digest.hexdigest()


@dataclass(frozen=True)
class Component:
    """One model: a folder or hub repository of its own, or a subfolder of a pipeline's. `option` is for messages."""

    repository: str
    option: str
    subfolder: str = ""
    revision: str | None = None
    variant: str | None = None

    def __str__(self) -> str:
        return f"{self.option} {self.repository}" + (f" ({self.subfolder})" if self.subfolder else "")

    def part(self, subfolder: str) -> "Component":
        return replace(self, subfolder=subfolder)

    def part_or_whole(self, subfolder: str) -> "Component":
        """For an option that takes a pipeline or the one model."""
        return self if self.has(CONFIG) and not self.has(PIPELINE_INDEX) else self.part(subfolder)

    def has(self, name: str) -> bool:
        return (self.folder(name) / name).is_file()

    def folder(self, *patterns: str) -> Path:
        """From the hub, the files that match a pattern are fetched first."""
        path = Path(os.path.expanduser(self.repository))  # noqa: PTH111 (Path's method raises for an unknown user)
        if path.is_dir():
            return path / self.subfolder
        if path.exists() or self.repository.startswith(("/", ".", "~")) or self.repository.count("/") > 1:
            raise UserError(f"{self} is not a folder. Give the model's folder, or its name on the hub.")
        from huggingface_hub import snapshot_download

        wanted = [str(Path(self.subfolder, pattern)) for pattern in patterns]
        with self.loading("files, as it is no folder here, from the hub"):
            return Path(
                snapshot_download(self.repository, revision=self.revision, allow_patterns=wanted), self.subfolder
            )

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.folder(name) / name
        if not path.is_file():
            raise UserError(
                f"{self} has no {name}. Give a model in the layout of diffusers, as save_pretrained writes."
            )
        return parse_object(read_small_file(path), path)

    @cached_property
    def config(self) -> dict[str, Any]:
        config = self.read_json(CONFIG)
        if config.get("quantization_config"):
            raise UserError(f"{self} is quantised. Give the model's 16- or 32-bit weights.")
        return config

    def config_of(self, class_name: str) -> dict[str, Any]:
        if (found := self.config.get("_class_name")) != class_name:
            raise UserError(f"{self} holds {found or 'no model of diffusers'}. Give one with {class_name}.")
        return self.config

    def weight_files(self) -> list[Path]:
        """Those of the variant. A part that does not come in the variant has its plain files, as in diffusers."""
        for variant in dict.fromkeys((self.variant, None)):
            if files := self._files_of(variant):
                return files
        variant = f", plain or of the variant {self.variant}" if self.variant else ""
        raise UserError(f"{self} has no safetensors weights{variant}. Check the folder and --task.variant.")

    def has_variant(self) -> bool:
        return bool(self._files_of(self.variant))

    def _files_of(self, variant: str | None) -> list[Path]:
        tag = f".{variant}" if variant else ""
        whole = [f"{stem}{tag}.safetensors" for stem in ("diffusion_pytorch_model", "model")]
        folder = self.folder(*whole, "*.index*.json")
        # The variant has stood in both places.
        index = rf"{_STEM}\.safetensors(\.index{re.escape(tag)}|{re.escape(tag)}\.index)\.json"
        for path in sorted(folder.glob("*.json")):
            if re.fullmatch(index, path.name):
                return self._shards(path)
        return [folder / name for name in whole if (folder / name).is_file()][:1]

    def _shards(self, index: Path) -> list[Path]:
        places = parse_object(read_small_file(index), index).get("weight_map")
        names = sorted({Path(str(name)).name for name in places.values()}) if isinstance(places, dict) else []
        folder = self.folder(*names) if names else index.parent
        if lacking := [name for name in names if not (folder / name).is_file()]:
            raise UserError(f"{self}: {lacking[0]} is missing, though {index.name} lists it. Restore it.")
        return [folder / name for name in names]

    def weights(self) -> Weights:
        return Weights(self.weight_files())

    @cached_property
    def digest(self) -> str:
        """Of the config and the weights, wherever they lie."""
        settings = {key: value for key, value in self.config.items() if not re.match(r"_|.*_version$", key)}
        return xxhash.xxh3_64_hexdigest(repr((sorted(settings.items()), self.weights().digest())).encode())

    @contextmanager
    def loading(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ImportError, OSError, RuntimeError, ValueError, SafetensorError) as error:
            # Under ZeRO-3, transformers raises a RuntimeError for a misshapen tensor even when asked only to report it.
            if isinstance(error, RuntimeError) and "size mismatch" not in str(error):
                raise
            reason = " ".join(str(error).split())[:600]
            raise UserError(f"{self}: cannot load its {what}. {reason}") from None
