"""The base of every video task: sizes, sample videos, a preview, and an export that `dstrainer sample` can use."""

import copy
import inspect
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dstrainer.api.callback import Callback
from dstrainer.api.task import BuildContext, Loss, Step, Task
from dstrainer.checkpoint.formats.hf_files import TASK_FILE, json_bytes
from dstrainer.config.checks import empty_values
from dstrainer.errors import UserError, require
from dstrainer.tasks.video.options import Request, Sampling
from dstrainer.tasks.video.sample_callbacks import Preview, SampleVideos
from dstrainer.utils.text_encoding import check_encoding

Networks = Mapping[str, nn.Module]
# For each name, one value a sample.
Batch = dict[str, list[Any]]


@dataclass(kw_only=True)
class VideoTask(Task):
    """A task that makes videos.

    Args:
        num_frames: Frames in a sample.
        height: Its height in pixels.
        width: Its width in pixels.
        samples: Sample videos.
        preview: Write the samples of the first so many steps to samples/preview/, as the task sees them.
        encoding: The encoding of manifests and captions that are not Unicode, such as gbk; cp1252 with a warning.
    """

    num_frames: int
    height: int
    width: int
    samples: Sampling = field(default_factory=Sampling)
    preview: int = 0
    encoding: str | None = None

    def __init_subclass__(cls) -> None:
        # --task.help shows only what the class's own docstring describes.
        inherited = "".join(inspect.cleandoc(base.__doc__ or "").partition("Args:")[2] for base in cls.__bases__)
        own = inspect.cleandoc(cls.__doc__ or "A video task.")
        cls.__doc__ = own + inherited if "Args:" in own else f"{own}\n\nArgs:{inherited}"

    def __post_init__(self) -> None:
        if problems := list(empty_values(self, "task.")):
            raise UserError("\n".join(problems))
        check_encoding(self.encoding)
        self.require_positive("num_frames height width samples.steps")
        self.require_within(0, math.inf, "preview samples.count samples.every samples.guidance")
        self._options = asdict(self)
        # The option has the name of a method, and would hide it.
        self.val_source = vars(self).pop("val_data")
        self.device = torch.device("cpu")
        self.step = Step(0, 0, training=False)
        # The batches that the Preview callback has yet to write.
        self.unpreviewed: list[Batch] = []

    def require_positive(self, options: str) -> None:
        """Check that the options, separated by spaces, are above 0 or unset."""
        for option in options.split():
            value = attrgetter(option)(self)
            require(value is None or 0 < value < math.inf, f"task.{option}", value, "more than 0")

    def require_within(self, low: float, high: float, options: str) -> None:
        """Check that the options, separated by spaces, are within the bounds or unset. A pair is a range."""
        bounds = f"{low} or more" if high == math.inf else f"from {low} to {high}"
        for option in options.split():
            value = attrgetter(option)(self)
            if isinstance(value, tuple | list):
                require(low <= value[0] <= value[1] <= high, f"task.{option}", value, f"a range [low, high], {bounds}")
            else:
                require(value is None or low <= value <= high, f"task.{option}", value, bounds)

    @abstractmethod
    def build(self, context: BuildContext, *, only_to_sample: bool) -> dict[str, nn.Module]:
        """Build the networks; with `only_to_sample`, only those that `generate` needs."""

    @abstractmethod
    def batch_loss(self, networks: Networks, batch: Batch) -> Loss:
        """The loss, summed over the samples."""

    @abstractmethod
    def requested(self, request: Request) -> dict[str, Any]:
        """Turn a request into a sample that `generate` can take."""

    @abstractmethod
    def generate(self, networks: Networks, batch: Batch) -> dict[str, Tensor]:
        """Generate videos (3, T, H, W) by name for a batch of one, the result first."""

    @abstractmethod
    def previews(self, batch: Batch) -> Iterator[dict[str, Tensor | str]]:
        """Yield each sample's videos and texts, by name."""

    @property
    @abstractmethod
    def playing_fps(self) -> float:
        """The frame rate of the videos that are written."""

    @property
    @abstractmethod
    def data_sets(self) -> tuple[Any, Any]:
        """The training data set, and the validation data set or None."""

    def train_data(self) -> Any:
        return self.data_sets[0]

    def val_data(self) -> Any:
        return self.data_sets[1]

    def build_networks(self, context: BuildContext) -> dict[str, nn.Module]:
        self.device = context.device
        return self.build(context, only_to_sample=False)

    def begin_step(self, step: Step) -> None:
        self.step = step

    def collate(self, samples: list[dict[str, Any]]) -> Batch:
        return {name: [sample[name] for sample in samples] for name in samples[0]}

    def count(self, batch: Batch) -> int:
        return len(batch["seed"])

    def loss(self, networks: Networks, batch: Batch) -> Loss:
        if self.step.training and self.step.number < self.preview:
            self.unpreviewed.append(batch)
        return self.batch_loss(networks, batch)

    @property
    def _makes_samples(self) -> bool:
        return bool(self.samples.count or self.samples.prompts)

    def callbacks(self) -> list[Callback]:
        callbacks: list[Callback] = []
        if self.preview:
            callbacks.append(Preview(self))
        if self._makes_samples:
            callbacks.append(SampleVideos(self))
        return callbacks

    def save_config(self, name: str, network: nn.Module, folder: Path) -> None:
        """Also write the task's options, from which `dstrainer sample` rebuilds it."""
        super().save_config(name, network, folder)
        options = copy.deepcopy(self._options)
        _make_model_paths_absolute(options)
        _make_model_paths_absolute(options.get("lip_sync", {}))
        (folder / TASK_FILE).write_bytes(json_bytes({"class_path": type(self).__name__, "init_args": options}))


def _make_model_paths_absolute(options: dict[str, Any]) -> None:
    """Change the options in place. A name on the hub stays as it is."""
    models = ("model", "vae", "transformer", "other_expert", "text_encoder", "encoder", "teacher", "student", "critic")
    for option in (*models, "mask_image"):
        if not options.get(option):
            continue
        path = Path(options[option]).expanduser()
        if path.exists():
            options[option] = str(path.absolute())
