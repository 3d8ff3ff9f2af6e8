"""Warn at the start of a run that will not fit. Nothing here may fail it, hold it up or change it."""

import copy
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from dstrainer.api.task import Task
from dstrainer.checkpoint.directory import FOLDER_NAME, CheckpointDir
from dstrainer.distributed.launcher import Placement
from dstrainer.plan.estimate import Estimate, Layout, disk_bytes, estimate
from dstrainer.plan.parameter_shapes import build_shapes, take_inventory
from dstrainer.utils.host_memory import host_limit, resident_bytes
from dstrainer.utils.sizes import in_gib
from dstrainer.zero import accelerator
from dstrainer.zero.config.resolve import Settings
from dstrainer.zero.memory_model import DEVICE

logger = logging.getLogger(__name__)

_REMEDY = "`dstrainer plan` with these options, --device_memory and --host_memory compares the presets."


def warn_unless_it_fits(
    task: Task, settings: Settings, ranks: int, folder: Path, disks: int, samples: int
) -> Callable[[Mapping[str, nn.Module]], None]:
    """Call before the networks are built, and call the result with them before the engine starts.

    Our own tasks are known to honour `shapes_only`, and are weighed at once. Any other is never asked to build twice:
    it is weighed by its real networks, before the masters and moments are added, which take far more.
    """
    placement, config = Placement.from_environment(), settings.config
    pending: list[Layout] = []

    def weigh(networks: Mapping[str, nn.Module], other_device_bytes: int = 0) -> None:
        if not pending:
            return
        with _harmless():
            inventory = take_inventory(task, networks, config, other_device_bytes)
            layout = pending.pop()
            need = estimate(settings, inventory, layout)
            by_epochs = -(-samples * (config.max_epochs or 1) // settings.global_batch_size)
            steps = (
                min(config.max_steps or by_epochs, by_epochs) if config.max_epochs else config.max_steps or by_epochs
            )
            _check_memory(need, layout)
            _check_disk(need, disk_bytes(need, config, steps) // disks, folder)

    if placement.rank == 0:
        with _harmless():
            on_cpu = accelerator.device().type == "cpu"
            device_bytes = None if on_cpu else torch.accelerator.get_memory_info()[1]
            pending.append(Layout(ranks, placement.local_size, on_cpu, resident_bytes(), device_bytes))
            if type(task).__module__.startswith("dstrainer."):
                weigh(*build_shapes(copy.copy(task), settings))
    return weigh


@contextmanager
def _harmless() -> Iterator[None]:
    """A real mistake is reported by the run itself, which meets it next."""
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except Exception as error:
        logger.debug("The run was not weighed: %r", error)


def _check_memory(need: Estimate, layout: Layout) -> None:
    limit, source = host_limit(resident_bytes() * layout.ranks_per_node)
    if need.node_host_bytes > limit:
        logger.warning(
            "This run will not fit in host memory: without its activations it needs about %s on this node, more than "
            "the %s %s. %s",
            *(in_gib(need.node_host_bytes), in_gib(limit), source, _REMEDY),
        )
    if layout.device_bytes and need.peaks[DEVICE] > layout.device_bytes:
        logger.warning(
            "This run will not fit on the device: without its activations a rank needs about %s, and it has %s. %s",
            *(in_gib(need.peaks[DEVICE]), in_gib(layout.device_bytes), _REMEDY),
        )


def _check_disk(need: Estimate, most: int, folder: Path) -> None:
    # The checkpoints' folder may be a link to another disk.
    checkpoint_dir = CheckpointDir(folder / FOLDER_NAME)
    stored = len(checkpoint_dir.steps())
    written = stored * need.state_bytes + bool(stored) * need.frozen_bytes
    to_come = max(most - written, min(most, need.state_bytes))
    free = shutil.disk_usage(checkpoint_dir.path if checkpoint_dir.path.exists() else folder).free
    if to_come > free:
        logger.warning(
            "This run will not fit on the disk: its checkpoints, of %s each, and its final model need about %s more in "
            "%s, and %s is free. Make room, lower --checkpoint.keep, or choose another --output_dir.",
            *(in_gib(need.state_bytes + need.frozen_bytes), in_gib(to_come), folder, in_gib(free)),
        )
