"""Put a run together: folder, settings, data, engine, and the state to start from."""

import logging
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dstrainer.api.task import Task
from dstrainer.checkpoint.formats.native.reader import Checkpoint
from dstrainer.checkpoint.location import parse_location, resolve
from dstrainer.checkpoint.retention import Retention
from dstrainer.checkpoint.save.async_saver import AsyncSaver
from dstrainer.checkpoint.source import Source
from dstrainer.checkpoint.storage.mirror import Mirror
from dstrainer.checkpoint.store import CheckpointStore, readable
from dstrainer.config import TrainConfig
from dstrainer.data.loader import BatchMaker
from dstrainer.distributed.heartbeat import watching_peers
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import DamagedCheckpointError, UserError
from dstrainer.plan.startup_check import warn_unless_it_fits
from dstrainer.training.bad_samples import report_left_out
from dstrainer.training.checkpointing import restore
from dstrainer.training.checkpointing.choose_resume import ResumePoint
from dstrainer.training.checkpointing.config_changes import announce_changes
from dstrainer.training.checkpointing.model_assets import collect_assets
from dstrainer.training.checkpointing.snapshot import as_json, resolved_options
from dstrainer.training.config_record import write_record
from dstrainer.training.initial_weights import InitialWeights, warn_of_modules_not_in_fp32
from dstrainer.training.output_dir import OutputDir
from dstrainer.training.state import Run
from dstrainer.update.ema import make_ema
from dstrainer.utils.logging import console_logging, file_logging
from dstrainer.zero import accelerator
from dstrainer.zero.config.resolve import Settings, resolve_settings
from dstrainer.zero.engine import Engine

logger = logging.getLogger(__name__)


@contextmanager
def open_run(task: Task, config: TrainConfig, components: dict[str, Any]) -> Iterator[tuple[Run, Source | None]]:
    """The run, ready for its next step, and the checkpoint that it has resumed from."""
    config.check()
    accelerator.join_job(config.peer_timeout)
    with ExitStack() as stack:
        world = HostGroup()
        stack.enter_context(watching_peers(config.peer_timeout, world.broadcast(secrets.token_hex(8))))
        stack.enter_context(console_logging(speak=world.is_main))
        folder = OutputDir(Path(config.output_dir).expanduser().absolute())
        disks = stack.enter_context(folder.held(world))
        store = CheckpointStore.connect(folder.checkpoint_dir, disks, world, _mirror(config, folder, world))
        store.check_one_run()
        point = ResumePoint(config.resume, folder, store, world)
        if world.is_main:
            stack.enter_context(file_logging(folder.path / "train.log"))
        settings = _settings(config, world, point.source)
        with world.sharing_errors():
            train_data, val_data = _data(task, config)
        _check_same_data(world, train_data, val_data)
        _set_tf32(config.tf32)
        weigh = warn_unless_it_fits(task, settings, world.size, folder.path, disks.count, len(train_data.samples))
        initial = stack.enter_context(closing(InitialWeights(settings.dtype, folder.path, disks, world)))

        def on_built(networks: Mapping[str, nn.Module]) -> None:
            weigh(networks)
            initial.collect(networks, is_fresh=point.source is None)

        engine = stack.enter_context(closing(Engine(task, settings, world, on_built)))
        warn_of_modules_not_in_fp32(engine.networks, settings.config.precision)
        with world.sharing_errors():
            identity = as_json(dict(task.identity()), f"{type(task).__name__}.identity()")
            identity.setdefault("data", {"samples": len(train_data.samples)})
            assets = collect_assets(task, engine.networks) if world.is_main and config.checkpoint.enabled else {}
        saver = stack.enter_context(closing(AsyncSaver(store, config.checkpoint, world, assets)))
        ema = make_ema(config, engine.trained, world)
        run = Run(task, world, folder, store, settings, engine, ema, saver, train_data, val_data, identity, components)
        run.originals = initial.originals
        _take_starting_state(run, point)
        yield run, point.source
        # Not after an error: peers would report the lost connection before this rank has reported the cause.
        world.close()


def _mirror(config: TrainConfig, folder: OutputDir, world: HostGroup) -> Mirror | None:
    if not config.checkpoint.mirror:
        return None
    place = parse_location(config.checkpoint.mirror.removeprefix("file://"))
    with world.sharing_errors():
        place = resolve(place)
        if place == folder.checkpoint_dir.path.resolve():
            raise UserError(f"--checkpoint.mirror {place} is the run's own folder of checkpoints. Give another place.")
        mirror = Mirror(place)
    return mirror


def _settings(config: TrainConfig, world: HostGroup, source: Source | None) -> Settings:
    of_ranks = world.all_gather(accelerator.fast_precisions())
    precisions = [name for name in of_ranks[0] if all(name in of_rank for of_rank in of_ranks)]
    with world.sharing_errors():
        settings = resolve_settings(config, world.size, precisions, source.run_state if source else None)
    return settings


def _data(task: Task, config: TrainConfig) -> tuple[BatchMaker, BatchMaker | None]:
    train, validation = task.train_data(), task.val_data()
    for samples, method in ((train, "train_data"), (validation, "val_data")):
        if samples is not None:
            report_left_out(samples, config.max_unreadable)
        if samples is not None and not len(samples):
            raise UserError(f"{type(task).__name__}.{method}() has no samples.")
    schedule = config.validation
    if validation is None and (schedule.at_start or schedule.every or schedule.every_epochs):
        raise UserError("The --validation options need validation data, and the task has none: give --task.val_data.")
    return (
        BatchMaker(task, train, config.seed, training=True),
        None if validation is None else BatchMaker(task, validation, config.seed, training=False),
    )


def _check_same_data(world: HostGroup, *makers: BatchMaker | None) -> None:
    sizes = world.all_gather([len(maker.samples) for maker in makers if maker])
    for rank, of_rank in enumerate(sizes):
        if of_rank != sizes[0]:
            raise UserError(
                f"Rank {rank} finds {of_rank} samples, and rank 0 {sizes[0]}. Give all hosts the same data."
            )


def _set_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed


def _take_starting_state(run: Run, point: ResumePoint) -> None:
    started = time.perf_counter()
    while point.source:
        try:
            with readable(point.source):
                restore.resume(run, point.source, frozen_as_built=point.takes_frozen_as_built)
            break
        except DamagedCheckpointError as error:
            point.fall_back(error)
    if point.source:
        logger.info(
            "Resumed from %s at step %d in %.2f s.", point.source.path, run.progress.step, time.perf_counter() - started
        )
        if point.origin:
            run.inherited["origin"] = point.origin
        if point.is_own:
            run.saved_step = run.progress.step
        if run.config.init_from:
            logger.info("--init_from is not read, since there is a checkpoint to resume.")
    else:
        restore.unround_masters(run)
        if run.config.init_from:
            restore.initialize(run, parse_location(run.config.init_from))
        if run.ema:
            run.ema.reset()
    run.schedule = run.settings.schedule(run.total_steps)
    _warn_of_endless_warm_up(run)
    if point.source:
        announce_changes(run, point.source)
    with run.world.sharing_errors():
        point.settle(will_save=run.config.checkpoint.enabled)
    _begin_mirroring(run, point)
    if run.world.is_main:
        _record(run, point)


def _record(run: Run, point: ResumePoint) -> None:
    state = {"config": resolved_options(run), "deepspeed_config": run.settings.deepspeed}
    resumed = point.source.run_state if point.source and point.is_own else {}
    if resumed and run.is_over:
        logger.warning("The run is at step %d already, so nothing is trained and no option applies.", run.progress.step)
        state = resumed
    write_record(run.folder.path, state, resumed)


def _warn_of_endless_warm_up(run: Run) -> None:
    own = {f"networks.{name}.schedule": each.schedule for name, each in run.config.networks.items() if each.schedule}
    for option, schedule in ({"schedule": run.config.schedule} | own).items():
        if (schedule.warmup_steps or 0) > run.total_steps:
            logger.warning(
                "The warm-up takes %d steps and the run only %d, so the learning rate never reaches its peak. Lower "
                "--%s.warmup_steps, or the DeepSpeed file's warmup_num_steps.",
                *(schedule.warmup_steps, run.total_steps, option),
            )


def _begin_mirroring(run: Run, point: ResumePoint) -> None:
    source = point.source if point.is_own else None
    if run_id := source and source.run_state.get("run_id"):
        run.inherited["run_id"] = run_id
    elif run.saver.uploader:
        run.inherited["run_id"] = run.world.broadcast(secrets.token_hex(8))
    if run.saver.uploader and run_id and isinstance(source, Checkpoint) and source.step not in run.store.mirrored_steps:
        # Which of the mirror's steps is the best is not known yet, so this copy prunes none.
        run.saver.uploader.offer(source, Retention())
