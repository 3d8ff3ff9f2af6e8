"""The start-up summary."""

import torch

from dstrainer.tensors.info import of_networks
from dstrainer.training.state import Run
from dstrainer.utils.text import aligned


def summarize(run: Run) -> str:
    settings, engine, config = run.settings, run.engine, run.config
    tensors = engine.describe_tensors()
    rows: dict[str, object] = {"task": type(run.task).__name__}
    for name in engine.networks:
        own = of_networks(tensors, [name]).values()
        trained, frozen = (sum(info.numel for info in own if info.role == role) for role in ("trained", "frozen"))
        rows[f"network {name}"] = f"{trained:,} trained and {frozen:,} frozen parameters"
    offloaded = [
        label for what, label in (("optimizer", "optimizer"), ("param", "parameters")) if settings.offloads(what)
    ]
    rows["layout"] = (
        f"ZeRO-{settings.stage} on {run.world.size} {engine.device.type} rank(s), {config.precision}, "
        f"offloaded: {' and '.join(offloaded) or 'nothing'}"
    )
    rows["CPU threads"] = f"{torch.get_num_threads()} on rank 0"
    rows["optimizer"] = engine.optimizer.description
    if settings.offloads("optimizer"):
        rows["lean offload"] = "on" if settings.is_lean else f"off: {settings.lean_obstacle}"
    rows["gradient checkpointing"] = ", ".join(engine.recomputed_networks) or (
        "none: name modules with --recomputed_classes" if config.gradient_checkpointing else "off"
    )
    padding = settings.micro_batch_size * settings.accumulation * run.world.size - settings.global_batch_size
    rows["batch"] = (
        f"{settings.global_batch_size} samples = {settings.micro_batch_size} a micro-batch x {settings.accumulation} "
        f"accumulated x {run.world.size} rank(s)" + (f", less {padding} unused" if padding else "")
    )
    rows["steps"] = f"{run.total_steps:,} over {len(run.train_data.samples):,} samples"
    if run.ema:
        decays = ", ".join(f"{config.of_network(name).ema.decay} for {name}" for name in run.ema.networks)
        rows["EMA"] = f"decay {decays}, every {config.ema.every} step(s), {config.ema.placement}"
    disks = run.store.disks.count
    rows["folder"] = f"{run.folder.path}{f', on {disks} separate disks' if disks > 1 else ''}"
    if run.store.mirror:
        rows["mirror"] = run.store.mirror
    return aligned(rows)
