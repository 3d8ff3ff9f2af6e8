"""Find the parts of a model, in a folder or on the hub, without loading them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError

from dstrainer.checkpoint.formats.hf_files import CONFIG, parse_object, read_small_file, read_weight_map
from dstrainer.checkpoint.weights import Weights
from dstrainer.errors import UserError

PIPELINE_INDEX = "model_index.json"
_WEIGHT_FILE_STEMS = ("diffusion_pytorch_model", "model")


@dataclass(frozen=True)
class Component:
    """One model's files: a folder or hub repository of its own, or a subfolder of a pipeline's.

    `option` is the command-line option that named it, for messages.
    """

    repository: str
    option: str
    subfolder: str = ""
    revision: str | None = None
    variant: str | None = None

    def __str__(self) -> str:
        name = f"{self.option} {self.repository}"
        return f"{name} ({self.subfolder})" if self.subfolder else name

    def part(self, subfolder: str) -> "Component":
        """The model in a subfolder of this pipeline."""
        return replace(self, subfolder=subfolder)

    def part_or_whole(self, subfolder: str) -> "Component":
        """This model if it stands alone, or else the pipeline's part. For an option that takes either."""
        if self.has(CONFIG) and not self.has(PIPELINE_INDEX):
            return self
        return self.part(subfolder)

    def has(self, name: str) -> bool:
        return (self.folder(name) / name).is_file()

    @property
    def _path(self) -> Path:
        return Path(os.path.expanduser(self.repository))  # noqa: PTH111 (Path's method raises for an unknown user)

    def local_file(self) -> Path | None:
        """The single file that the option names, if it names one."""
        return self._path if self._path.is_file() else None

    def local_folder(self) -> Path | None:
        """The folder on this machine, or None for a name on the hub. Anything else is refused."""
        path = self._path
        if path.is_dir():
            return path / self.subfolder
        if not path.exists() and path.suffix in (".safetensors", ".pth"):
            raise UserError(f"{self.option} {self.repository} does not exist. Give the file's path on this machine.")
        if path.exists() or self.repository.startswith(("/", ".", "~")) or self.repository.count("/") > 1:
            raise UserError(f"{self} is not a folder. Give the model's folder, or its name on the hub.")
        return None

    def folder(self, *patterns: str) -> Path:
        """The folder of the files. From the hub, those that match a pattern are downloaded first."""
        if local := self.local_folder():
            return local
        from huggingface_hub import snapshot_download

        wanted = [str(Path(self.subfolder, pattern)) for pattern in patterns]
        with self.loading("files, as it is no folder here, from the hub"):
            snapshot = snapshot_download(self.repository, revision=self.revision, allow_patterns=wanted)
        return Path(snapshot, self.subfolder)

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
        """The config, which must be that of the diffusers class with this name."""
        found = self.config.get("_class_name")
        if found != class_name:
            raise UserError(f"{self} holds {found or 'no model of diffusers'}. Give one with {class_name}.")
        return self.config

    def weight_files(self) -> list[Path]:
        """The variant's safetensors files. A part that lacks the variant has its plain files, as in diffusers."""
        files = self._files_of(self.variant)
        if not files and self.variant is not None:
            files = self._files_of(None)
        if not files:
            variant = f", plain or of the variant {self.variant}" if self.variant else ""
            raise UserError(f"{self} has no safetensors weights{variant}. Check the folder and --task.variant.")
        return files

    def has_variant(self) -> bool:
        return bool(self._files_of(self.variant))

    def _files_of(self, variant: str | None) -> list[Path]:
        tag = f".{variant}" if variant else ""
        single_files = [f"{stem}{tag}.safetensors" for stem in _WEIGHT_FILE_STEMS]
        folder = self.folder(*single_files, "*.index*.json")
        # Published models have the variant on either side of ".index".
        indexes = [f"{stem}.safetensors.index{tag}.json" for stem in _WEIGHT_FILE_STEMS]
        indexes += [f"{stem}.safetensors{tag}.index.json" for stem in _WEIGHT_FILE_STEMS]
        for path in sorted(folder.glob("*.json")):
            if path.name in indexes:
                return self._shards(path)
        for name in single_files:
            if (folder / name).is_file():
                return [folder / name]
        return []

    def _shards(self, index: Path) -> list[Path]:
        names = sorted({Path(str(name)).name for name in read_weight_map(index).values()})
        if not names:
            return []
        folder = self.folder(*names)
        for name in names:
            if not (folder / name).is_file():
                raise UserError(f"{self}: {name} is missing, though {index.name} lists it. Restore it.")
        return [folder / name for name in names]

    def weights(self) -> Weights:
        return Weights.in_files(self.weight_files())

    def local_weights(self) -> Weights | None:
        """For a plan, which downloads no weights and needs none."""
        try:
            return self.weights() if self._path.exists() else None
        except UserError:
            return None

    @cached_property
    def digest(self) -> str:
        """A digest of the config and the weights that does not depend on where they lie."""
        settings = {key: value for key, value in self.config.items() if not re.match(r"_|.*_version$", key)}
        described = (sorted(settings.items()), self.weights().digest())
        return xxhash.xxh3_64_hexdigest(repr(described).encode())

    @contextmanager
    def loading(self, what: str) -> Iterator[None]:
        """Turn a library's failure to load the model's `what` into a UserError."""
        try:
            yield
        except (ImportError, OSError, RuntimeError, ValueError, SafetensorError) as error:
            # Under ZeRO-3, transformers raises a RuntimeError for a misshapen tensor even when asked only to report it.
            if isinstance(error, RuntimeError) and "size mismatch" not in str(error):
                raise
            reason = " ".join(str(error).split())[:600]
            raise UserError(f"{self}: cannot load its {what}. {reason}") from None
