"""Put the trainer's update into a DeepSpeed engine that a script drives."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import UserError
from dstrainer.tensors.info import TensorInfo
from dstrainer.update.lr_schedules import Rates
from dstrainer.update.param_groups import GroupSettings
from dstrainer.update.updater import Updater, UpdateRequest
from dstrainer.utils.replacing import replaced
from dstrainer.zero.build_networks import full_shape
from dstrainer.zero.config.settings import Settings
from dstrainer.zero.engine_core import EngineCore
from dstrainer.zero.patches import lean_offload
from dstrainer.zero.script.groups import group_rates, trained_parameters

# For each parameter, a weak reference to the engine that was last started on it.
_ENGINES = WeakIdKeyDictionary()


class ScriptEngine(EngineCore):
    """Replaces methods of one engine, which is `deepspeed`, and of its ZeRO optimizer. No class is changed."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, settings: Settings, **arguments: Any
    ) -> None:
        self._is_live = False
        if lean_offload.should_return_freed_memory(settings):
            lean_offload.return_freed_memory()
        parameters = {}
        tensors = {}
        groups = {}
        for key, (parameter, number) in trained_parameters(model, optimizer).items():
            self._take_from_earlier_engine(parameter)
            parameters[key] = parameter
            tensors[key] = TensorInfo(full_shape(parameter), torch.float32, "trained")
            groups[key] = GroupSettings(number=number)
        self.world = HostGroup()
        super().__init__(model, parameters, settings, self.world, **arguments)
        self.deepspeed = self._deepspeed
        self.optimizer = optimizer
        self.tensors = tensors
        self.updater = Updater(
            settings.config, self, tensors, groups, self.world, settings.update_options(self.world.size)
        )
        self._group_count = len(optimizer.param_groups)
        self._is_in_backward = False
        self._patch(self.deepspeed, self._stage.wrapper)
        if lean_offload.should_return_freed_memory(settings):
            # The script loaded its weights into the heap, and DeepSpeed has just moved them out of it.
            lean_offload.return_freed_memory()
        self._is_live = True

    def discard_gradient(self) -> None:
        assert self._lean is not None
        self._lean.discard_gradient()

    def stock_optimizer_state(self) -> dict[str, Any]:
        """What DeepSpeed's ZeRO optimizer saves of itself, with the masters and without moments."""
        wrapper = self._stage.wrapper
        # ZeRO-3 rewrites the groups meanwhile.
        with replaced(wrapper, "optimizer", self._relay):
            return dict(type(wrapper).state_dict(wrapper))

    def _take_from_earlier_engine(self, parameter: nn.Parameter) -> None:
        """That engine's hooks would take each gradient before this one saw it."""
        earlier = _ENGINES[parameter]() if parameter in _ENGINES else None
        if earlier and earlier._is_live:
            earlier.deepspeed.destroy()
        _ENGINES[parameter] = weakref.ref(self)

    def _patch(self, engine: Any, wrapper: Any) -> None:
        # Schedulers and scripts reach the groups through the wrapper.
        wrapper.optimizer = self.optimizer
        engine.basic_optimizer = self.optimizer
        engine.client_optimizer = self.optimizer
        engine.config = self._settings.deepspeed
        wrapper.step = self._update
        self._stock_backward = engine.backward
        engine.backward = self._backward
        self._stock_prologue = wrapper.backward_prologue
        wrapper.backward_prologue = self._backward_prologue
        self._stock_epilogue = wrapper.backward_epilogue
        wrapper.backward_epilogue = self._backward_epilogue
        wrapper.destroy = self._destroy
        engine.offload_states = _refuse_offload_states
        # Where DeepSpeed's own zero_grad drops what has been accumulated. ZeRO-1 on more ranks leaves it to torch.
        is_lone_zero1 = self._settings.stage == 1 and self.world.size == 1
        if self._settings.stage == 3 or is_lone_zero1:
            wrapper.zero_grad = partial(self._zero_grad, wrapper.zero_grad)
        if is_lone_zero1:
            engine.zero_grad = partial(self._zero_grad, engine.zero_grad)

    def _zero_grad(self, stock_zero_grad: Callable[..., None], *arguments: Any, **options: Any) -> None:
        stock_zero_grad(*arguments, **options)
        # DeepSpeed also calls it as a backward pass ends.
        if not self._is_in_backward:
            self.discard_gradient()

    def _destroy(self) -> None:
        self._is_live = False
        wrapper = self._stage.wrapper
        with replaced(wrapper, "optimizer", self._relay):
            type(wrapper).destroy(wrapper)

    def _backward(self, loss: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        self._begin_backward(loss)
        self._is_in_backward = True
        try:
            return self._stock_backward(loss, *arguments, **options)
        finally:
            self._is_in_backward = False

    def _backward_prologue(self) -> None:
        if not self._is_in_backward:
            # The script has called `loss.backward()`, and not the engine.
            self._begin_backward(None)
            self._is_in_backward = True
        self._stock_prologue()

    def _backward_epilogue(self) -> None:
        self._stock_epilogue()
        assert self._lean is not None
        self._lean.end_backward()
        self._is_in_backward = False

    def _update(self, closure: None = None) -> None:
        if not self._is_live:
            raise UserError("This engine was destroyed, or a later one has taken its parameters. Step that one.")
        wrapper = self._stage.wrapper
        groups = group_rates(self.optimizer)
        if len(groups) != self._group_count:
            raise UserError("The optimizer's groups have changed since DeepSpeed started. Give it all of them before.")
        self._settings.config.max_grad_norm = max(0.0, float(wrapper.clip_grad))
        rates = Rates(groups[0]["lr"], groups=groups)
        result = self.updater.update(UpdateRequest(self.tensors.keys(), rates, self.deepspeed.global_steps))
        wrapper._global_grad_norm = torch.tensor(result.grad_norm)
        # Otherwise torch's schedulers warn that they are stepped before their optimizer.
        vars(self.optimizer)["_opt_called"] = True

    def _take_step(self) -> bool:
        assert self._lean is not None
        self._lean.step()
        return not self._stage.wrapper.overflow


def _refuse_offload_states(*arguments: Any, **options: Any) -> None:
    raise UserError("Under lean offload the optimizer's state is on the host already. Leave offload_states out.")
