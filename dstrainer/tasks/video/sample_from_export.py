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
from dstrainer.models.wan.modalities import modality_prompt_asset
from dstrainer.tasks import VIDEO_TASKS
from dstrainer.tasks.video.options import Request
from dstrainer.tasks.video.task import VideoTask
from dstrainer.tensors.keys import split_key
from dstrainer.utils.devices import computes_in_bf16, to_device
from dstrainer.utils.text import abridged


def described_task(export: Path) -> dict[str, Any]:
    """Read the task that an export names. It must be built in, so that a downloaded folder cannot name code to run."""
    files = [*export.glob(TASK_FILE), *sorted(export.glob(f"*/{TASK_FILE}"))]
    if not files:
        raise UserError(f"{export} has no {TASK_FILE}. Give a video run's final/ or final-ema/, or its export.")
    task = parse_object(read_small_file(files[0]), files[0])
    if str(task.get("class_path")) not in VIDEO_TASKS or not isinstance(task.get("init_args"), dict):
        raise UserError(f"{files[0]} does not describe one of {', '.join(VIDEO_TASKS)}.")
    init_args = task["init_args"]
    init_args.pop("cache", None)
    # An export without an adapter has had it merged into the weights.
    if not files[0].with_name(ADAPTER_CONFIG).exists():
        init_args.pop("lora", None)
    prompts = init_args.get("modality_prompts")
    for modality, prompt in prompts.items() if isinstance(prompts, dict) else ():
        if prompt == modality_prompt_asset(modality):
            prompts[modality] = str(files[0].parent / prompt)
    return {"class_path": task["class_path"], "init_args": init_args}


@torch.no_grad()
def generate_from(task: VideoTask, export: Path, request: Request) -> Mapping[str, Tensor]:
    """Build the task's networks with the export's weights, and generate the requested videos."""
    task.device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    context = plain_context(task.device, torch.bfloat16 if computes_in_bf16(task.device) else torch.float32)
    sample = task.requested(request)
    networks = task.build(context, only_to_sample=True)
    for name, network in networks.items():
        if (export / name).is_dir():
            _load_weights(network, export / name)
        # An export has only trained networks. The other expert's tensors have the same names, and must stay as built.
        elif any(parameter.requires_grad for parameter in network.parameters()):
            _load_weights(network, export)
        for parameter in network.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(context.dtype)
        network.to(task.device).eval()
    return task.generate(networks, to_device(task.collate([sample]), task.device))


def _load_weights(network: nn.Module, folder: Path) -> None:
    """Load every trainable parameter from the folder, and those frozen ones that it has."""
    source = open_weights(folder)
    tensors = source.tensors if source else {}
    keys = {split_key(key)[1]: key for key in tensors}
    wanted = {}
    lacking = []
    for name, parameter in network.named_parameters():
        if name in keys and tensors[keys[name]].shape == parameter.shape:
            wanted[name] = parameter
        elif name in keys or parameter.requires_grad:
            lacking.append(name)
    if lacking or not source:
        raise UserError(f"{folder} has no weights that fit {abridged(lacking)}. Give the whole export of a run.")
    for name, parameter in wanted.items():
        parameter.copy_(source.read(keys[name], 0, parameter.numel()).view(parameter.shape))
