"""The start-up summary."""

import torch

from dstrainer.api.task import Task
from dstrainer.tensors.info import of_networks
from dstrainer.training.setup import Run
from dstrainer.utils.text import aligned
from dstrainer.zero.config.settings import Settings
from dstrainer.zero.engine import Engine


def summarize(task: Task, run: Run) -> str:
    settings = run.settings
    config = settings.config
    rows: dict[str, object] = {"task": type(task).__name__}
    rows |= _network_rows(run.engine)
    rows["layout"] = _layout(settings, run.world.size, run.engine.device)
    rows["CPU threads"] = f"{torch.get_num_threads()} on rank 0"
    rows["optimizer"] = run.updater.optimizers.describe()
    if settings.offloads("optimizer"):
        rows["lean offload"] = _on_unless(settings.lean_obstacle)
    if settings.is_lean:
        rows["split masters"] = _on_unless(settings.split_obstacle)
        rows["overlapped update"] = _on_unless(settings.overlap_obstacle(run.world.size))
    if on_disk := run.updater.store.describe():
        rows["state on disk"] = f"{on_disk} on rank 0"
    if_none = "none: name modules with --recomputed_classes" if config.gradient_checkpointing else "off"
    rows["gradient checkpointing"] = ", ".join(run.engine.networks.recomputed) or if_none
    rows["batch"] = _batch(settings, run.world.size)
    rows["steps"] = f"{run.progress.total_steps:,} over {run.progress.position.epoch_length:,} samples"
    if run.updater.ema:
        decays = [f"{config.of_network(name).ema.decay} for {name}" for name in run.updater.ema.networks]
        rows["EMA"] = f"decay {', '.join(decays)}, every {config.ema.every} step(s), {config.ema.placement}"
    disks = run.store.disks.count
    rows["folder"] = f"{run.folder.path}, on {disks} separate disks" if disks > 1 else run.folder.path
    if run.store.mirror:
        rows["mirror"] = run.store.mirror
    return aligned(rows)


def _on_unless(obstacle: str | None) -> str:
    return f"off: {obstacle}" if obstacle else "on"


def _network_rows(engine: Engine) -> dict[str, str]:
    tensors = engine.describe_tensors()
    rows = {}
    for name in engine.networks.by_name:
        own = of_networks(tensors, [name]).values()
        trained = sum(info.numel for info in own if info.role == "trained")
        frozen = sum(info.numel for info in own if info.role == "frozen")
        rows[f"network {name}"] = f"{trained:,} trained and {frozen:,} frozen parameters"
    return rows


def _layout(settings: Settings, world_size: int, device: torch.device) -> str:
    offloaded = []
    if settings.offloads("optimizer"):
        offloaded.append("optimizer")
    if settings.offloads("param"):
        offloaded.append("parameters")
    return (
        f"ZeRO-{settings.stage} on {world_size} {device.type} rank(s), {settings.config.precision}, "
        f"offloaded: {' and '.join(offloaded) or 'nothing'}"
    )


def _batch(settings: Settings, world_size: int) -> str:
    text = (
        f"{settings.global_batch_size} samples = {settings.micro_batch_size} a micro-batch x {settings.accumulation} "
        f"accumulated x {world_size} rank(s)"
    )
    padding = settings.micro_batch_size * settings.accumulation * world_size - settings.global_batch_size
    return f"{text}, less {padding} unused" if padding else text
