"""Generate from an export, which names its task and that task's options."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dstrainer.checkpoint.formats.hf_files import ADAPTER_CONFIG, TASK_FILE, parse_object, read_small_file
from dstrainer.checkpoint.formats.plain_weights import open_weights
from dstrainer.errors import UserError
from dstrainer.models.sharded_loading import plain_context
from dstrainer.tasks import VIDEO_TASKS
from dstrainer.tasks.video.options import Request
from dstrainer.tasks.video.task import VideoTask
from dstrainer.tensors.keys import split_key
from dstrainer.utils.devices import computes_in_bf16, to_device
from dstrainer.utils.text import abridged


def described_task(export: Path) -> dict[str, Any]:
    """Only a built-in task, so that a downloaded folder cannot name code to run."""
    if not (files := [*export.glob(TASK_FILE), *sorted(export.glob(f"*/{TASK_FILE}"))]):
        raise UserError(f"{export} has no {TASK_FILE}. Give a video run's final/ or final-ema/, or its export.")
    task = parse_object(read_small_file(files[0]), files[0])
    if str(task.get("class_path")) not in VIDEO_TASKS or not isinstance(task.get("init_args"), dict):
        raise UserError(f"{files[0]} does not describe one of {', '.join(VIDEO_TASKS)}.")
    unused = {"cache"} | (set() if files[0].with_name(ADAPTER_CONFIG).exists() else {"lora"})
    return {
        "class_path": task["class_path"],
        "init_args": {k: v for k, v in task["init_args"].items() if k not in unused},
    }


@torch.no_grad()
def generate_from(task: VideoTask, export: Path, request: Request) -> Mapping[str, Tensor]:
    task.device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    context = plain_context(task.device, torch.bfloat16 if computes_in_bf16(task.device) else torch.float32)
    sample = task.requested(request)
    networks = task.build(context, only_to_sample=True)
    for name, network in networks.items():
        _load(network, export / name if (export / name).is_dir() else export)
        for parameter in network.parameters():
            parameter.data = parameter.data.to(context.dtype)
        network.to(task.device).eval()
    return task.generate(networks, to_device(task.collate([sample]), task.device))


def _load(network: nn.Module, folder: Path) -> None:
    source = open_weights(folder)
    stored = {split_key(key)[1]: key for key in source.tensors} if source else {}
    wanted = {name: each for name, each in network.named_parameters() if each.requires_grad or name in stored}
    lacking = [
        name
        for name, each in wanted.items()
        if not source or name not in stored or source.tensors[stored[name]].shape != each.shape
    ]
    if lacking or not source:
        raise UserError(f"{folder} has no weights that fit {abridged(lacking)}. Give the whole export of a run.")
    for name, parameter in wanted.items():
        parameter.copy_(source.read(stored[name], 0, parameter.numel()).view(parameter.shape))
