"""Warn at the start of a run that will not fit in memory or on the disk.

Only the state that a run holds throughout is counted, so the figures are lower bounds. `dstrainer plan` adds the
buffers and activations.
"""

import copy
import logging
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from dstrainer.api.task import Task
from dstrainer.checkpoint.directory import FOLDER_NAME, CheckpointDir
from dstrainer.distributed.launcher import Placement
from dstrainer.errors import UserError
from dstrainer.plan.estimate import Layout
from dstrainer.plan.parameter_shapes import Inventory, build_on_meta_device, take_inventory
from dstrainer.plan.spilling import Spill, spill_of
from dstrainer.plan.state_sizes import (
    FileSizes,
    disk_bytes,
    ema_bytes,
    file_sizes,
    moment_bytes,
    scale_bytes,
    total_steps,
)
from dstrainer.utils.host_memory import host_limit, resident_bytes
from dstrainer.utils.sizes import in_gib
from dstrainer.zero import accelerator
from dstrainer.zero.config.settings import Settings
from dstrainer.zero.memory_model import FP32, lean_master_width

logger = logging.getLogger(__name__)

_REMEDY = "`dstrainer plan` with these options, --device_memory and --host_memory looks for settings that fit."


def warn_unless_it_fits(
    task: Task, settings: Settings, ranks: int, folder: Path, disks: int, samples: int
) -> Callable[[Mapping[str, nn.Module]], None]:
    """Warn, on rank 0, if the run cannot fit.

    Call this before the networks are built, and call its result with them before the engine starts. Our own tasks are
    known to honour `shapes_only`, and are checked at once. Any other is never asked to build twice: it is checked by
    its real networks, before the masters and moments are added, which take far more.
    """
    placement = Placement.from_environment()
    if placement.rank != 0:
        return _do_nothing
    on_cpu = accelerator.device().type == "cpu"
    device_bytes = None if on_cpu else torch.accelerator.get_memory_info()[1]
    layout = Layout(ranks, placement.local_size, on_cpu, resident_bytes(), device_bytes)

    def check(networks: Mapping[str, nn.Module], other_device_bytes: int = 0) -> None:
        # The run itself meets a mistake or a bad disk next, and reports it on all ranks.
        with suppress(UserError, OSError):
            inventory = take_inventory(task, networks, settings.config, other_device_bytes)
            _check_memory(settings, inventory, layout)
            sizes = file_sizes(settings, inventory)
            folder_bytes = disk_bytes(sizes, settings.config, total_steps(settings, samples))
            scratch_bytes = _node_spill(settings, inventory, layout).total
            _check_disk(sizes, folder_bytes // disks, folder, _bytes_beside(folder, settings.spill_dir, scratch_bytes))

    if not type(task).__module__.startswith("dstrainer."):
        return check
    try:
        # The copy and the forked generator keep this from changing the run.
        with torch.random.fork_rng(devices=[]):
            networks, other_device_bytes = build_on_meta_device(copy.copy(task), settings)
    except (UserError, OSError) as error:
        logger.debug("The run's size is checked once its networks are built: %r", error)
        return check
    check(networks, other_device_bytes)
    return _do_nothing


def minimum_memory(settings: Settings, inventory: Inventory, layout: Layout) -> tuple[int, int]:
    """The least bytes that the run needs in the host memory of rank 0's node, and on one device."""
    config = settings.config
    weight_shards = layout.ranks if settings.stage == 3 else 1
    state_shards = layout.ranks if settings.stage else 1

    # What one rank holds.
    weights = inventory.weight_bytes(settings.dtype) // weight_shards
    moments = sum(moment_bytes(settings, parameter) for parameter in inventory.trained)
    width = _master_and_gradient_bytes(settings, on_cpu=layout.on_cpu)
    state = (width * inventory.count(trained=True) + moments) // state_shards
    host = layout.process_bytes * (1 + config.loader_workers)
    device = inventory.buffer_bytes + inventory.other_device_bytes
    if settings.offloads("param"):
        host += weights
    else:
        device += weights
    if settings.offloads("optimizer"):
        host += state
    else:
        device += state
    if layout.on_cpu:
        host += device
        device = 0

    ema = sum(ema_bytes(settings, parameter) for parameter in inventory.trained)
    if config.ema.placement == "sharded":
        ema = layout.ranks_per_node * ema // state_shards
    node_host = layout.ranks_per_node * host + ema - _node_spill(settings, inventory, layout).total
    if settings.stage != 3:
        # Whole models pass through host memory as they load, which may be the peak when little is trained.
        loading = min(layout.ranks_per_node, config.ranks_loading_at_once) * weights
        node_host = max(node_host, layout.ranks_per_node * layout.process_bytes + loading)
    return node_host, device


def _node_spill(settings: Settings, inventory: Inventory, layout: Layout) -> Spill:
    """What rank 0's node keeps on disk, if the ranks' shares are even."""
    masters = lean_master_width(settings, on_cpu=layout.on_cpu) * inventory.count(trained=True)
    moments = sum(moment_bytes(settings, each) - scale_bytes(settings, each) for each in inventory.trained)
    ema = sum(ema_bytes(settings, each) for each in inventory.trained)
    if settings.config.ema.placement == "sharded":
        ema //= layout.ranks
    of_rank_0 = spill_of(settings, masters // layout.ranks, moments // layout.ranks, ema)
    return of_rank_0.on_node(settings, layout.ranks_per_node)


def _bytes_beside(folder: Path, spill_dir: Path | None, scratch_bytes: int) -> int:
    """What state on disk takes of the file system that holds `folder`."""
    if spill_dir is None:
        return 0
    # The run makes that folder later.
    existing = next(path for path in (spill_dir, *spill_dir.parents) if path.exists())
    return scratch_bytes if existing.stat().st_dev == folder.stat().st_dev else 0


def _master_and_gradient_bytes(settings: Settings, *, on_cpu: bool) -> int:
    """The bytes per trained parameter, beside its weight and its moments."""
    width = settings.dtype.itemsize
    if not settings.offloads("optimizer"):
        # An fp32 weight can be its own master.
        return width if width == FP32 else FP32 + width
    if settings.is_lean:
        return lean_master_width(settings, on_cpu=on_cpu) + width
    # DeepSpeed's own offload keeps each gradient in fp32 as well.
    return FP32 + width + FP32


def _do_nothing(networks: Mapping[str, nn.Module]) -> None:
    pass


def _check_memory(settings: Settings, inventory: Inventory, layout: Layout) -> None:
    node_host, device = minimum_memory(settings, inventory, layout)
    limit, source = host_limit(resident_bytes() * layout.ranks_per_node)
    if node_host > limit:
        logger.warning(
            "This run will not fit in host memory: without its activations it needs about %s on this node, more than "
            "the %s %s. %s",
            in_gib(node_host),
            in_gib(limit),
            source,
            _REMEDY,
        )
    if layout.device_bytes and device > layout.device_bytes:
        logger.warning(
            "This run will not fit on the device: without its activations a rank needs about %s, and it has %s. %s",
            in_gib(device),
            in_gib(layout.device_bytes),
            _REMEDY,
        )


def _check_disk(sizes: FileSizes, folder_bytes: int, folder: Path, scratch_bytes: int) -> None:
    """Warn unless the disk has room for what `folder` still lacks of `folder_bytes`, and for one more checkpoint."""
    checkpoint_dir = CheckpointDir(folder / FOLDER_NAME)
    stored = len(checkpoint_dir.steps())
    written = stored * sizes.state_bytes + sizes.frozen_bytes if stored else 0
    to_come = max(folder_bytes - written, min(folder_bytes, sizes.state_bytes))
    # The checkpoints' folder may be a link to another disk.
    free = shutil.disk_usage(checkpoint_dir.path if checkpoint_dir.path.exists() else folder).free
    free = max(0, free - scratch_bytes)
    if to_come > free:
        logger.warning(
            "This run will not fit on the disk: its checkpoints, of %s each, and its final model need about %s more in "
            "%s, and %s is free%s. Make room, lower --checkpoint.keep, or choose another --output_dir.",
            in_gib(sizes.checkpoint_bytes),
            in_gib(to_come),
            folder,
            in_gib(free),
            " beside the state on disk" if scratch_bytes else "",
        )
