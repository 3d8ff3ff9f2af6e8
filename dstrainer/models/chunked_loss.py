"""A language model's cross-entropy, a slice of the vocabulary at a time, so that the full logits never exist.

The model runs with a stand-in for its head, whose output notes what the model then does to the logits, such as scaling
or capping them. The real head is called once, and does the same to each slice.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy

logger = logging.getLogger(__name__)

IGNORED = -100
LOGITS_AT_ONCE = 1 << 24

_ELEMENTWISE = {"mul", "__mul__", "__rmul__", "div", "__truediv__", "__div__", "tanh", "float", "to", "contiguous"}

Change = Callable[[torch.Tensor], torch.Tensor]


def summed_loss(model: Any, targets: torch.Tensor, **inputs: Any) -> tuple[torch.Tensor, Any]:
    """The loss against one target for each position, and the model's output, which has no logits."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    # Within the model's own forward, so that ZeRO-3 sees the gradient pass through each module that encloses the head.
    with _forward_replaced(base, partial(_forward_to_loss, base, base.forward, targets.flatten())):
        output = model(**inputs)
    return output.logits, output


def _forward_to_loss(model: Any, forward: Any, targets: torch.Tensor, /, *arguments: Any, **keywords: Any) -> Any:
    with _head_deferred(model):
        output = forward(*arguments, **keywords)
    logits = output.logits
    if isinstance(logits, _DeferredLogits) and "whole" not in vars(logits):
        with _forward_replaced(logits.head, partial(_head_loss, logits.head, logits.change, targets)):
            output.logits = logits.head(logits.hidden)
    else:
        _warn_of_full_logits(type(model).__name__)
        output.logits = _plain_loss(logits, targets)
    return output


@cache
def _warn_of_full_logits(model: str) -> None:
    logger.warning("The loss cannot be computed in chunks with this head of %s, so its full logits are held.", model)


def _plain_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return cross_entropy(logits.flatten(0, -2).float(), targets, ignore_index=IGNORED, reduction="sum")


@contextmanager
def _forward_replaced(module: Any, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if own:
            module.forward = own


@contextmanager
def _head_deferred(model: Any) -> Iterator[None]:
    head = outer = model.get_output_embeddings()
    if hasattr(outer, "modules_to_save"):
        head = outer.modules_to_save[outer.active_adapters[0]]
    is_plain = type(head) is nn.Linear and "forward" not in vars(head)
    # Only the model's own child: deferred logits must not pass the hooks that ZeRO-3 puts on a module in between.
    names = [name for name, child in model.named_children() if is_plain and child is outer]
    for name in names:
        setattr(model, name, _StandIn(head))
    try:
        yield
    finally:
        for name in names:
            setattr(model, name, outer)


class _StandIn(nn.Module):
    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        vars(self)["head"] = head

    def __getattr__(self, name: str) -> Any:
        return getattr(self.head, name)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return _DeferredLogits.of(self.head, hidden, lambda logits: logits)


class _DeferredLogits(torch.Tensor):
    """Stands for `change(head(hidden))`, and is computed in full if anything but an elementwise change is asked."""

    head: nn.Linear
    hidden: torch.Tensor
    change: Change

    @classmethod
    def of(cls, head: nn.Linear, hidden: torch.Tensor, change: Change) -> "_DeferredLogits":
        with torch.utils._python_dispatch._disable_current_modes():
            deferred = torch.empty(0, device="meta").as_subclass(cls)
        vars(deferred).update(head=head, hidden=hidden, change=change)
        return deferred

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, rest, keywords = args[0] if args else None, args[1:], kwargs or {}
        constant = not any(isinstance(value, torch.Tensor) for value in (*rest, *keywords.values()))
        if isinstance(first, cls) and "whole" not in vars(first) and function.__name__ in _ELEMENTWISE and constant:
            return cls.of(first.head, first.hidden, lambda raw: function(first.change(raw), *rest, **keywords))
        args, keywords = torch.utils._pytree.tree_map_only(cls, cls._computed, (args, keywords))
        return function(*args, **keywords)

    def _computed(self) -> torch.Tensor:
        # Kept, since the model may change it in place.
        if "whole" not in vars(self):
            vars(self)["whole"] = self.change(self.head(self.hidden))
        return vars(self)["whole"]


def _head_loss(head: nn.Linear, change: Change, targets: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    if len(targets) * head.out_features <= LOGITS_AT_ONCE:
        return _plain_loss(change(nn.Linear.forward(head, hidden)), targets)
    return _SlicedLoss.apply(hidden.flatten(0, -2), head.weight, head.bias, targets, change)


class _SlicedLoss(torch.autograd.Function):
    """Slicing the vocabulary, and not the tokens, writes each row of the weight's gradient once, with one rounding."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, bias: Any, targets: Any, change: Change) -> torch.Tensor:
        normalizer = hidden.new_full(targets.shape, -torch.inf, dtype=torch.float32)
        chosen = torch.zeros_like(normalizer)
        for _, raw, columns, is_here in _slices(hidden, weight, bias, targets):
            logits = change(raw).float()
            normalizer = torch.logaddexp(normalizer, logits.logsumexp(1))
            chosen += torch.where(is_here, logits.gather(1, columns), 0.0).squeeze(1)
        ctx.save_for_backward(hidden, weight, bias, targets, normalizer)
        ctx.change = change
        return torch.where(targets != IGNORED, normalizer - chosen, 0.0).sum()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, bias, targets, normalizer = ctx.saved_tensors
        of_token = torch.where(targets != IGNORED, upstream, 0.0)[:, None]
        to_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        to_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        to_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for rows, raw, columns, is_here in _slices(hidden, weight, bias, targets):
            with torch.enable_grad():
                logits = ctx.change(raw.requires_grad_()).float()
            to_logits = (logits - normalizer[:, None]).exp_().scatter_add_(1, columns, -is_here.float()).mul_(of_token)
            (to_raw,) = torch.autograd.grad(logits, raw, to_logits)
            to_hidden += to_raw @ weight[rows]
            if to_weight is not None:
                torch.mm(to_raw.T, hidden, out=to_weight[rows])
            if to_bias is not None:
                to_bias[rows] = to_raw.sum(0)
        return to_hidden.to(hidden.dtype), to_weight, to_bias, None, None


def _slices(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, targets: torch.Tensor
) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor, torch.Tensor]]:
    """The head's rows, their output, each target's column in it, and whether the target is among them."""
    width = max(1, LOGITS_AT_ONCE // len(hidden))
    # Tensor cores need aligned sides.
    width = width // 64 * 64 or width
    for start in range(0, len(weight), width):
        rows = slice(start, start + width)
        raw = hidden @ weight[rows].T if bias is None else torch.addmm(bias[rows], hidden, weight[rows].T)
        columns = targets[:, None] - start
        yield rows, raw, columns.clamp(0, raw.shape[1] - 1), (columns >= 0) & (columns < raw.shape[1])
