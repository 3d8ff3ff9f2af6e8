"""Passes through recomputed modules on a device, with and without offload. The argument is a file for the findings."""

import gc
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from dstrainer.config import TrainConfig
from dstrainer.zero.activation_checkpointing import enable_recomputation, to_host

SHAPE = (256, 16)
INPUT_BYTES = 4 * SHAPE[0] * SHAPE[1]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(SHAPE[1], SHAPE[1])

    def forward(self, hidden, other=None, scale=None, in_place=False):
        if in_place:
            hidden.mul_(2)
        if other is not None:
            hidden = hidden + other * scale
        return self.linear(hidden).tanh()


def networks(offload, depth=4, stash=None):
    """Two networks, and an input. If `offload` is None they do not recompute."""
    # Earlier networks must not be freed in the midst of a measurement.
    gc.collect()
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator()
    built = {name: nn.Sequential(*(Block() for _ in range(depth))).to(device) for name in ("first", "second")}
    if offload is not None:
        config = TrainConfig(recomputed_classes=["Block"], offload_activations=offload)
        enable_recomputation(SimpleNamespace(recomputed_classes=list), built, config, stash)
    return built["first"], built["second"], torch.randn(SHAPE).to(device).requires_grad_()


def several_networks(first, second, x):
    second(first(second(x))).sum().backward()


def dropped_graphs(first, second, x):
    hidden = first(x)
    second(x)
    first(hidden).sum().backward()
    second(x)


def dropped_prefetch(first, second, x):
    """The pass ends with the inputs of a module of another graph on their way, and then that graph goes."""
    unused = second(x)
    first(x).sum().backward()
    del unused


def retained_graph(first, second, x):
    output = first(x)
    output.sum().backward(retain_graph=True)
    second(output).square().sum().backward(retain_graph=True)
    output.mean().backward()


def out_of_order(first, second, x):
    outputs = [block(x) for block in (*first, *second)]
    for place in (3, 6, 1, 0, 7, 5, 2, 4):
        outputs[place].sum().backward()


def partial_pass(first, second, x):
    hidden = first(x)
    output = second(hidden)
    (gradient,) = torch.autograd.grad(output.sum(), hidden, create_graph=True)
    (output.sum() + gradient.square().sum()).backward()


def odd_inputs(first, second, x):
    """Transposed, broadcast, on the host, and without a gradient."""
    transposed = x.t().contiguous().t()
    hidden = first[0](transposed, other=x[:1].expand(SHAPE), scale=torch.tensor(0.5, requires_grad=True))
    first[1](hidden, other=x.detach(), scale=3).sum().backward()


def written_inputs(first, second, x):
    hidden = x + 1
    for block in first:
        hidden = block(hidden + 1, in_place=True)
    hidden.sum().backward()


def failed_call(first, second, x):
    try:
        first[0](x + 1, other=x, scale="no number")
    except TypeError:
        first(x).sum().backward()


def another_stream(first, second, x):
    main = torch.accelerator.current_stream()
    other = torch.Stream(x.device)
    other.wait_stream(main)
    with other:
        apart = second(x.detach().requires_grad_()).sum()
    first(x).sum().backward()
    with other:
        apart.backward()
    main.wait_stream(other)


SCENARIOS = [
    several_networks,
    dropped_graphs,
    dropped_prefetch,
    retained_graph,
    out_of_order,
    partial_pass,
    odd_inputs,
    written_inputs,
    failed_call,
    another_stream,
]


def outcome_of(scenario, offload):
    """The gradients, and the device memory that stays taken although the graphs are gone."""
    first, second, x = networks(offload)
    leaves = [x, *first.parameters(), *second.parameters()]
    before = torch.accelerator.memory_allocated()
    scenario(first, second, x)
    gradients = [leaf.grad.cpu() for leaf in leaves if leaf.grad is not None]
    for leaf in leaves:
        leaf.grad = None
    return {"gradients": gradients, "left": torch.accelerator.memory_allocated() - before}


class Copies(TorchDispatchMode):
    """Lists the copies over the bus. Each host buffer is numbered as it first appears."""

    def __init__(self):
        super().__init__()
        self.events = []
        self._buffers = {}
        self._computing_stream = torch.accelerator.current_stream()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.copy_.default and args[0].is_cpu != args[1].is_cpu:
            on_host = args[0] if args[0].is_cpu else args[1]
            number = self._buffers.setdefault(on_host.data_ptr(), len(self._buffers))
            is_aside = torch.accelerator.current_stream() != self._computing_stream
            self.events.append(f"{'down' if args[0].is_cpu else 'up'} {number}{'' if is_aside else ' in line'}")
        return function(*args, **(kwargs or {}))


def order_of_work():
    first, second, x = networks(offload=True, depth=2)
    with Copies() as copies:
        for number, block in enumerate([*first, *second]):
            block.linear.register_forward_pre_hook(lambda *_, number=number: copies.events.append(f"run {number}"))
        second(first(x)).sum().backward()
    return copies.events


@contextmanager
def host_never_waits():
    if torch.accelerator.current_accelerator().type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        yield
        torch.cuda.set_sync_debug_mode("default")
        return
    import simulated_device

    with simulated_device.trace() as events:
        yield
    assert {kind for kind, _ in events} <= {"d2h async pinned", "h2d async pinned"}, events


def peaks(offload, depth, stash=None):
    """What the forward pass leaves on the device, its peak and the backward pass's, in inputs of a module."""
    first, _, x = networks(offload, depth, stash)
    # The gradients then exist.
    first(x).sum().backward()
    before = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    with host_never_waits():
        loss = first(x).sum()
        sizes = {"kept": torch.accelerator.memory_allocated(), "forward": torch.accelerator.max_memory_allocated()}
        loss.backward()
    sizes["backward"] = torch.accelerator.max_memory_allocated()
    return {name: (size - before) // INPUT_BYTES for name, size in sizes.items()}


def findings():
    found = {"plain": {}, "offloaded": {}}
    for scenario in SCENARIOS:
        found["plain"][scenario.__name__] = outcome_of(scenario, offload=None)
        found["offloaded"][scenario.__name__] = outcome_of(scenario, offload=True)
    found["order"] = order_of_work()
    found["peaks"] = {"shallow": peaks(True, 3), "deep": peaks(True, 12), "not offloaded": peaks(False, 12)}
    found["peaks"]["in line"] = peaks(True, 12, to_host)
    return found


if __name__ == "__main__":
    gc.freeze()
    torch.save(findings(), sys.argv[1])
