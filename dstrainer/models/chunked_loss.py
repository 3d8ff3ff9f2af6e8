"""A language model's cross-entropy, a slice of the vocabulary at a time, so that the full logits never exist.

The model runs with a stand-in for its head, whose output notes what the model then does to the logits, such as scaling
or capping them. The real head is called once, and does the same to each slice.

torch's `linear_cross_entropy` cannot take the place of this: it has no way to scale or cap the logits.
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

IGNORE_INDEX = -100
LOGITS_AT_ONCE = 1 << 24

_ELEMENTWISE = {"mul", "__mul__", "__rmul__", "div", "__truediv__", "__div__", "tanh", "float", "to", "contiguous"}

# What a model does to its head's output, element by element.
LogitTransform = Callable[[torch.Tensor], torch.Tensor]


def summed_loss_and_correct(model: Any, targets: torch.Tensor, **inputs: Any) -> tuple[torch.Tensor, torch.Tensor, Any]:
    """Return the loss against one target for each position, the number of hits, and the model's output.

    A hit is a target whose logit is the largest; the count stays on the device. The output has no logits.
    """
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    owner = _head_owner(base)
    scorer = _Scorer(targets.flatten())
    # Within the model's own forward, so that ZeRO-3 sees the gradient pass through each module that encloses the head.
    with _forward_replaced(owner, partial(_forward_to_loss, owner, owner.forward, scorer)):
        output = model(**inputs)
    return output.logits, scorer.correct, output


def _head_owner(model: Any) -> Any:
    """The model, or the whole language model within it. Llama 4 has one, and hands on its logits as they are."""
    if getattr(model.config, "model_type", None) == "llama4":
        return model.language_model
    return model


class _Scorer:
    """Computes the summed loss, and keeps the number of right predictions: a model's output has no place for that."""

    correct: torch.Tensor

    def __init__(self, targets: torch.Tensor) -> None:
        self._targets = targets

    def loss_of_logits(self, logits: torch.Tensor) -> torch.Tensor:
        logits = logits.flatten(0, -2).float()
        self.correct = (logits.argmax(1) == self._targets).sum()
        return cross_entropy(logits, self._targets, ignore_index=IGNORE_INDEX, reduction="sum")

    def loss_of_hidden(self, head: nn.Linear, transform: LogitTransform, hidden: torch.Tensor) -> torch.Tensor:
        # peft's copy of a tied head has `in_features` and `out_features` the wrong way round.
        if len(self._targets) * len(head.weight) <= LOGITS_AT_ONCE:
            return self.loss_of_logits(transform(nn.Linear.forward(head, hidden)))
        total, self.correct = _SlicedLoss.apply(hidden.flatten(0, -2), head.weight, head.bias, self._targets, transform)
        return total


def _forward_to_loss(model: Any, forward: Any, scorer: _Scorer, /, *args: Any, **kwargs: Any) -> Any:
    """Run the model's forward, and put the summed loss in the place of the output's logits."""
    with _head_deferred(model):
        output = forward(*args, **kwargs)
    logits = output.logits
    if isinstance(logits, _DeferredLogits) and _is_deferred(logits):
        with _forward_replaced(logits.head, partial(scorer.loss_of_hidden, logits.head, logits.transform)):
            output.logits = logits.head(logits.hidden)
    else:
        _warn_of_full_logits(type(model).__name__)
        output.logits = scorer.loss_of_logits(logits)
    return output


@cache
def _warn_of_full_logits(model: str) -> None:
    logger.warning("The loss cannot be computed in chunks with this head of %s, so its full logits are held.", model)


@contextmanager
def _forward_replaced(module: Any, forward: Callable[..., Any]) -> Iterator[None]:
    instance_forward = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if instance_forward:
            module.forward = instance_forward


@contextmanager
def _head_deferred(model: Any) -> Iterator[None]:
    """Swap the model's head for a stand-in, if it is a plain linear layer."""
    output_layer = model.get_output_embeddings()
    head = output_layer
    # peft wraps a head that it trains in full.
    if hasattr(output_layer, "modules_to_save"):
        head = output_layer.modules_to_save[output_layer.active_adapters[0]]
    is_plain = type(head) is nn.Linear and "forward" not in vars(head)
    # Only the model's own child: deferred logits must not pass the hooks that ZeRO-3 puts on a module in between.
    names = [name for name, child in model.named_children() if is_plain and child is output_layer]
    for name in names:
        setattr(model, name, _HeadStandIn(head))
    try:
        yield
    finally:
        for name in names:
            setattr(model, name, output_layer)


class _HeadStandIn(nn.Module):
    """Has the head's attributes, and returns deferred logits."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        # Not registered as a submodule.
        vars(self)["head"] = head

    def __getattr__(self, name: str) -> Any:
        return getattr(self.head, name)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return _DeferredLogits.of(self.head, hidden, lambda logits: logits)


class _DeferredLogits(torch.Tensor):
    """Stands for `transform(head(hidden))`. Any operation but an elementwise one computes it in full."""

    head: nn.Linear
    hidden: torch.Tensor
    transform: LogitTransform

    @classmethod
    def of(cls, head: nn.Linear, hidden: torch.Tensor, transform: LogitTransform) -> "_DeferredLogits":
        with torch.utils._python_dispatch._disable_current_modes():
            deferred = torch.empty(0, device="meta").as_subclass(cls)
        vars(deferred).update(head=head, hidden=hidden, transform=transform)
        return deferred

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        rest = args[1:]
        has_other_tensors = any(isinstance(value, torch.Tensor) for value in (*rest, *kwargs.values()))
        if (
            isinstance(first, cls)
            and _is_deferred(first)
            and function.__name__ in _ELEMENTWISE
            and not has_other_tensors
        ):
            return cls.of(first.head, first.hidden, lambda raw: function(first.transform(raw), *rest, **kwargs))
        args, kwargs = torch.utils._pytree.tree_map_only(cls, cls._materialize, (args, kwargs))
        return function(*args, **kwargs)

    def _materialize(self) -> torch.Tensor:
        # Kept, since the model may change it in place.
        if _is_deferred(self):
            vars(self)["materialized"] = self.transform(self.head(self.hidden))
        return vars(self)["materialized"]


def _is_deferred(logits: _DeferredLogits) -> bool:
    return "materialized" not in vars(logits)


class _SlicedLoss(torch.autograd.Function):
    """The head, the summed cross-entropy and the count of right predictions in one.

    The backward pass computes each slice's logits again. Slicing the vocabulary, and not the tokens, writes each row of
    the weight's gradient once, with one rounding.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Any, weight: Any, bias: Any, targets: Any, transform: LogitTransform
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logsumexp = hidden.new_full(targets.shape, -torch.inf, dtype=torch.float32)
        target_logits = torch.zeros_like(logsumexp)
        largest = torch.full_like(logsumexp, -torch.inf)
        predictions = torch.zeros_like(targets)
        for rows, raw, target_columns, has_target in _vocabulary_slices(hidden, weight, bias, targets):
            logits = transform(raw).float()
            logsumexp = torch.logaddexp(logsumexp, logits.logsumexp(1))
            target_logits += torch.where(has_target, logits.gather(1, target_columns), 0.0).squeeze(1)
            largest_here, columns = logits.max(1)
            predictions = torch.where(largest_here > largest, rows.start + columns, predictions)
            largest = torch.maximum(largest, largest_here)
        ctx.save_for_backward(hidden, weight, bias, targets, logsumexp)
        ctx.transform = transform
        total = torch.where(targets != IGNORE_INDEX, logsumexp - target_logits, 0.0).sum()
        return total, (predictions == targets).sum()

    @staticmethod
    def backward(ctx: Any, grad_loss: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, bias, targets, logsumexp = ctx.saved_tensors
        grad_tokens = torch.where(targets != IGNORE_INDEX, grad_loss, 0.0)[:, None]
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for rows, raw, target_columns, has_target in _vocabulary_slices(hidden, weight, bias, targets):
            with torch.enable_grad():
                logits = ctx.transform(raw.requires_grad_()).float()
            # The softmax, less one at the target.
            grad_logits = (logits - logsumexp[:, None]).exp_()
            grad_logits.scatter_add_(1, target_columns, -has_target.float())
            grad_logits.mul_(grad_tokens)
            (grad_raw,) = torch.autograd.grad(logits, raw, grad_logits)
            grad_hidden += grad_raw @ weight[rows]
            if grad_weight is not None:
                torch.mm(grad_raw.T, hidden, out=grad_weight[rows])
            if grad_bias is not None:
                grad_bias[rows] = grad_raw.sum(0)
        return grad_hidden.to(hidden.dtype), grad_weight, grad_bias, None, None


def _vocabulary_slices(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, targets: torch.Tensor
) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Yield some rows of the head, their output, each target's column in it, and whether the target is among them."""
    width = max(1, LOGITS_AT_ONCE // len(hidden))
    # Tensor cores need aligned sides.
    if width >= 64:
        width = width // 64 * 64
    for start in range(0, len(weight), width):
        rows = slice(start, start + width)
        raw = hidden @ weight[rows].T if bias is None else torch.addmm(bias[rows], hidden, weight[rows].T)
        columns = targets[:, None] - start
        has_target = (columns >= 0) & (columns < raw.shape[1])
        yield rows, raw, columns.clamp(0, raw.shape[1] - 1), has_target
