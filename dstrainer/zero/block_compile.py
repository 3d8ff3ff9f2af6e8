"""torch.compile, block by block.

Tracing a whole loss would take in the recomputation, the sliced loss and a task's own Python, none of which it can
follow. Blocks hold nearly all of the work, and those of one class share their compiled code.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from dstrainer.errors import UserError

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


def make_compiler(backend: str) -> Compiler:
    """`torch.compile` with this backend, set up to agree with recomputation and with a run that is not compiled."""
    if backend not in torch.compiler.list_backends(exclude_tags=()):
        raise UserError(f"--compile_backend {backend} is not one of {', '.join(torch.compiler.list_backends())}.")
    # A recomputation must run the graph that the first pass ran, and not one that has been compiled since.
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
    # Dropout then draws the masks that it would draw without compiling.
    options: Any = {"fallback_random": True} if backend == "inductor" else None
    return lambda function: torch.compile(function, backend=backend, options=options)


def compile_blocks(networks: Iterable[nn.Module], compiler: Compiler) -> None:
    """Compile the forward of each block once. A network without a list of blocks is compiled whole."""
    blocks: list[nn.Module] = []
    for network in networks:
        blocks += list(_blocks_of(network)) or [network]
    # Networks may share a block.
    for block in dict.fromkeys(blocks):
        block.forward = compiler(block.forward)


def _blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that are entries of a ModuleList and have a forward."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and type(child).forward is not nn.Module.forward:
            yield child
        else:
            yield from _blocks_of(child)
