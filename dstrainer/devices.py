"""What a torch device can do."""

import torch


def computes_in_bf16(device: torch.device) -> bool:
    """Whether `device` is an accelerator with bf16 arithmetic in hardware. False for every CPU."""
    if device.type == "cpu":
        return False
    return bool(torch.get_device_module(device).is_bf16_supported(including_emulation=False))
