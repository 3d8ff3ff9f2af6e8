"""Ask what a torch device can do, and move a batch to it."""

import copy
from collections.abc import MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch


def computes_in_bf16(device: torch.device) -> bool:
    """Whether `device` is an accelerator with bf16 arithmetic in hardware. False for every CPU."""
    if device.type == "cpu":
        return False
    return bool(torch.get_device_module(device).is_bf16_supported(including_emulation=False))


def to_device(value: Any, device: torch.device) -> Any:
    """A copy of a batch with its tensors on the device, through mappings, sequences and dataclasses."""
    if isinstance(value, torch.Tensor) and value.is_cpu and not value.is_pinned():
        # The runtime has read pageable memory by the time that the call returns, so the device need not catch up.
        return value.to(device, non_blocking=True)
    if hasattr(type(value), "to"):
        return value.to(device)
    if isinstance(value, list | tuple):
        parts = [to_device(part, device) for part in value]
        is_namedtuple = hasattr(value, "_fields")
        return type(value)(*parts) if is_namedtuple else type(value)(parts)
    if isinstance(value, MutableMapping):
        moved = copy.copy(value)
        moved.update({key: to_device(part, device) for key, part in value.items()})
        return moved
    if is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in fields(value):
            # The class may be frozen.
            object.__setattr__(instance, field.name, to_device(getattr(value, field.name), device))
        return instance
    return value
