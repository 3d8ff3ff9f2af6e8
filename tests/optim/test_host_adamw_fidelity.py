"""How far the weights end from fp32 AdamW's. `pytest -s` prints the figures of docs/optimizer.md."""

import pytest
import torch
from bitsandbytes.optim import AdamW8bit

from dstrainer.optim import HostAdamW8bit

STEPS = 3000
LENGTH = 4096


def stream(kind):
    generator = torch.Generator().manual_seed(0)
    mean = 0.3 * torch.randn(LENGTH, generator=generator)
    size = 0.001 * torch.exp(1.5 * torch.randn(LENGTH, generator=generator))
    for step in range(STEPS):
        grad = (torch.randn(LENGTH, generator=generator) + mean) * size
        if kind == "shrinking":
            grad *= 0.1 ** (step / STEPS)
        if kind == "sparse":
            grad *= torch.rand(LENGTH, generator=generator) < 0.02
        if kind == "spike" and step == 100:
            grad[::256] = 1e6
        yield grad


def distances_from_fp32(kind, optimizer_classes):
    weights = [torch.zeros(LENGTH) for _ in range(1 + len(optimizer_classes))]
    classes = [torch.optim.AdamW, *optimizer_classes]
    optimizers = [make([weight], weight_decay=0) for make, weight in zip(classes, weights, strict=True)]
    for grad in stream(kind):
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.grad = grad.clone()
            optimizer.step()
    reference, *others = weights
    return [float((weight - reference).norm() / reference.norm()) for weight in others]


@pytest.mark.parametrize("kind", ["steady", "shrinking", "sparse", "spike"])
def test_it_ends_near_fp32_adamw_and_nearer_than_bitsandbytes(kind):
    ours, theirs = distances_from_fp32(kind, [HostAdamW8bit, AdamW8bit])
    print(f"{kind}: HostAdamW8bit {ours:.1%}, bitsandbytes {theirs:.1%}")
    assert 0 < ours <= 0.12
    assert ours < theirs
