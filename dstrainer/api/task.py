"""What a user implements to train something new."""

from __future__ import annotations

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch
    from torch import nn

    from dstrainer.api.callback import Callback


class Samples(Protocol):
    """Anything with a length and an index, such as a list or a map-style torch Dataset.

    It may raise UnreadableSample for a sample. It may also have `buckets`, a label for each sample such that only
    samples of one label can be collated; `mixture`, the length and weight of each data set that it joins end to end;
    and `left_out`, a message for each sample that it found unusable at the start.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class BuildContext:
    """What a task needs to know while it builds its networks.

    Under ZeRO-3, modules that are constructed inside `with context.sharded():` are sharded as they are made, and their
    parameters can be read or written only inside `with context.gathered(parameters):`. Under the other stages both
    do nothing. transformers' `from_pretrained` needs neither.

    Read a large model and move it to `device` inside `with context.loading():`, which few of a node's ranks are in at
    once. Under ZeRO-3, where all ranks load together and none holds the model, it does nothing.

    With `shapes_only`, as under `dstrainer plan`, the default device is `meta`: build from configs, fetch no weights.
    """

    dtype: torch.dtype
    device: torch.device
    seed: int
    sharded: Callable[[], AbstractContextManager[Any]]
    gathered: Callable[[Iterable[nn.Parameter]], AbstractContextManager[Any]]
    shapes_only: bool = False
    loading: Callable[[], AbstractContextManager[Any]] = nullcontext


@dataclass(frozen=True)
class Step:
    """What the coming calls of `loss` are for. It is the same on all ranks."""

    # Steps done before this one.
    number: int
    seed: int
    # The networks that these passes train; none in validation.
    trains: tuple[str, ...] = ()
    training: bool = True
    # In validation, one of the task's `validation_settings`.
    setting: str | None = None

    def random(self, purpose: str) -> random.Random:
        """For a choice that holds for the whole step. Every validation makes the same choices."""
        return random.Random(repr((self.seed, purpose, self.number if self.training else "validation")))


@dataclass
class Loss:
    """A batch's summed loss, and further sums to log. The trainer divides each by the count of its batches."""

    total: torch.Tensor
    metrics: Mapping[str, torch.Tensor | float] = field(default_factory=dict)


class Task(ABC):
    """A job: its networks, its data and its loss. Every rank makes the same calls."""

    @abstractmethod
    def build_networks(self, context: BuildContext) -> Mapping[str, nn.Module]:
        """The networks by name. Parameters with `requires_grad` are trained; a network with none is in eval mode."""

    @abstractmethod
    def train_data(self) -> Samples:
        """The training samples. The global random generators are seeded by a sample's place as it is fetched."""

    def val_data(self) -> Samples | None:
        """The validation samples, if there are any."""
        return None

    def collate(self, samples: list[Any]) -> Any:
        """Join samples into a batch. The tensors in it are moved to the device, in their own dtypes."""
        from torch.utils.data import default_collate

        return default_collate(samples)

    @abstractmethod
    def count(self, batch: Any) -> float:
        """How many things (tokens, clips) the batch's loss is a sum over, found without a forward pass."""

    @abstractmethod
    def loss(self, networks: Mapping[str, nn.Module], batch: Any) -> torch.Tensor | Loss:
        """The loss, summed and not averaged. Under ZeRO-3 all ranks must call the same modules in the same order."""

    def tokens_in_batch(self, batch: Any) -> int | None:
        """For the log's throughput: the tokens that the networks read, without padding. None if there are no tokens."""
        return None

    def begin_step(self, step: Step) -> None:  # noqa: B027 (optional)
        """Called before the passes of each turn of a step, and before those of each validation setting."""

    def turns(self, step: int) -> Sequence[Sequence[str]] | None:
        """The networks to train after `step` steps, such as `[["generator"], ["critic"]]`; None is all at once.

        Each turn goes over the step's batches and updates its networks. Gradients pass through the other networks and
        leave them as they are.
        """
        return None

    def validation_settings(self) -> Sequence[str]:
        """Names under each of which validation runs once. The first one's loss is `val_loss`."""
        return ()

    def recomputed_classes(self) -> Sequence[str]:
        """Class names of the modules that gradient checkpointing recomputes, where a network has no switch for it."""
        return ()

    def callbacks(self) -> Sequence[Callback]:
        """Callbacks that belong to every run of this task. They come before the user's."""
        return ()

    def largest_batch(self, size: int) -> Any:
        """A batch of `size` samples that needs the most memory, for `dstrainer plan`. Only its shapes matter."""
        samples = self.train_data()
        return self.collate([samples[index % len(samples)] for index in range(size)])

    def other_device_bytes(self, context: BuildContext) -> int:
        """For `dstrainer plan`: what each rank holds beside its networks, such as an encoder that is not stored."""
        return 0

    def identity(self) -> Mapping[str, Any]:
        """JSON values that tell this model and data from others. A resume is refused if one of them has changed."""
        return {}

    def save_config(self, name: str, network: nn.Module, folder: Path) -> None:
        """Write the files that belong beside the network's exported weights. Called once, on rank 0."""
        from dstrainer.utils.library_config import save_library_config

        save_library_config(network, folder)
