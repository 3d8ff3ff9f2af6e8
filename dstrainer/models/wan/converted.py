"""Files under Wan-AI's names, which ComfyUI has too, presented with a config and names as diffusers has them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from dstrainer.checkpoint.weights import StoredTensor, Weights
from dstrainer.errors import UserError
from dstrainer.models.pretrained_files import Component

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Converted(Component, ABC):
    """One part of Wan, whose sizes are read from its tensors.

    Its weights are the file that the option names, or else `file_name` in the folder, or else the folder's own.
    """

    file_name: str = ""
    # For messages.
    description: ClassVar[str]
    # The beginnings of the names of what such a file may hold beside this part.
    other_models: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def at(cls, source: Component, **others: Any) -> Self:
        return cls(**{each.name: getattr(source, each.name) for each in fields(Component)}, **others)

    @abstractmethod
    def translate(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """The tensors under the names that the model's class has for them. An unknown one keeps its name."""

    @abstractmethod
    def config_for(self, shapes: Shapes) -> dict[str, Any]:
        """The config that fits the translated tensors. May raise a KeyError for one that is missing."""

    def weight_files(self) -> list[Path]:
        if file := self.local_file():
            return [file]
        if not self.file_name:
            return super().weight_files()
        if not self.has(self.file_name):
            raise UserError(f"{self} has no {self.file_name}, which is {self.description}. Download it there.")
        return [self.folder(self.file_name) / self.file_name]

    def has_variant(self) -> bool:
        return False

    def weights(self) -> Weights:
        stored = Weights.in_files(self.weight_files(), without=self.other_models)
        return Weights(self.translate(stored.tensors))

    @cached_property
    def config(self) -> dict[str, Any]:
        try:
            return self.config_for(self.weights().shapes)
        except KeyError as error:
            reason = f"it has no tensor for {error.args[0]}"
        except (IndexError, ValueError):
            reason = "its tensors have other shapes"
        raise UserError(f"{self} is not {self.description}: {reason}. Give that part, whole.")


def count_numbered(shapes: Shapes, pattern: str) -> int:
    """How many different numbers the pattern's group finds at the start of the names."""
    return len({found[1] for name in shapes if (found := re.match(pattern, name))})
