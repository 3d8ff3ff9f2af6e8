"""Where each ZeRO stage keeps its masters and weights. These are DeepSpeed's internals, which a contract test lists."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from deepspeed.runtime.utils import all_gather_dp_groups
from torch import nn


@dataclass
class Shard:
    """This rank's range of a trained parameter, and where it lies in the tensor that DeepSpeed steps."""

    parameter: nn.Parameter
    # The range within the flattened parameter.
    offset: int
    length: int
    # DeepSpeed's tensors that hold this range among others, and where it starts in both.
    masters: torch.Tensor
    weights: torch.Tensor
    start: int

    def view_in(self, flat: torch.Tensor) -> torch.Tensor:
        """A view of this range in a tensor that is laid out like `masters`."""
        return flat.detach().view(-1)[self.start : self.start + self.length]


@dataclass
class Stage(ABC):
    """One rank's view of a started DeepSpeed optimizer, with the same methods for every ZeRO stage."""

    # DeepSpeed's wrapper around the optimizer that it was given; at stage 0 in fp32, that optimizer itself.
    wrapper: Any
    rank: int

    @abstractmethod
    def shards(self) -> Iterator[Shard]:
        """One for each trained parameter. Its length is 0 if this rank updates none of it."""

    def local_range(self, parameter: nn.Parameter) -> tuple[int, torch.Tensor]:
        """The offset and a view of what this rank holds of the weights that the forward pass reads."""
        return 0, parameter.data.view(-1)

    def weight_handle(self, parameter: nn.Parameter) -> torch.Tensor:
        """The tensor through which the model and DeepSpeed read this rank's weights."""
        return parameter

    def gradient(self, shard: Shard) -> torch.Tensor | None:
        """The shard's gradient. It is valid only during DeepSpeed's step, until the shard has been updated."""
        return None if shard.masters.grad is None else shard.view_in(shard.masters.grad)

    def end_accumulation(self) -> None:  # noqa: B027 (stage 0 has nothing to do)
        """Do what DeepSpeed's own step does beside the update."""

    @abstractmethod
    def publish_weights(self) -> None:
        """Make changes to each rank's own range of the weights visible to the forward pass on all ranks."""

    @property
    def loss_scaler(self) -> Any:
        """The object that holds the loss scale, which stage 0 names differently. None if there is none."""
        return getattr(self.wrapper, "loss_scaler", None) or getattr(self.wrapper, "loss_scale_config", None)


class Stage0(Stage):
    """Stage 0: every rank holds and updates everything."""

    def shards(self) -> Iterator[Shard]:
        masters = self.wrapper.param_groups[0]["params"]
        # In fp32 the parameters are their own masters.
        parameters = self.wrapper.fp16_groups[0] if hasattr(self.wrapper, "fp16_groups") else masters
        for parameter, master in zip(parameters, masters, strict=True):
            yield Shard(parameter, offset=0, length=parameter.numel(), masters=master, weights=parameter, start=0)

    def publish_weights(self) -> None:
        """Every rank holds everything."""


class Stage1And2(Stage):
    """Stages 1 and 2: each rank steps one equal slice of all trained weights laid end to end."""

    def shards(self) -> Iterator[Shard]:
        masters = self.wrapper.single_partition_of_fp32_groups[0]
        weights = self.wrapper.parallel_partitioned_bit16_groups[0][self.rank]
        partition_start = self.rank * masters.numel()
        partition_stop = partition_start + masters.numel()
        # A parameter's own _hp_mapping is wrong under round_robin_gradients.
        parameters = self.wrapper.round_robin_bit16_groups[0]
        parameter_starts = self.wrapper.round_robin_bit16_offsets[0]
        for parameter, parameter_start in zip(parameters, parameter_starts, strict=True):
            start = max(parameter_start, partition_start)
            stop = min(parameter_start + parameter.numel(), partition_stop)
            yield Shard(
                parameter,
                offset=start - parameter_start,
                length=max(0, stop - start),
                masters=masters,
                weights=weights,
                start=start - partition_start,
            )

    def end_accumulation(self) -> None:
        # After `parameter.data = backup`, as EMA code does it, the parameter would never see the flat weights again.
        self.wrapper._update_model_bit16_weights(0)

    def publish_weights(self) -> None:
        if len(self.wrapper.parallel_partitioned_bit16_groups[0]) == 1:
            # A lone rank has nothing to exchange, and its update may still be writing.
            return
        all_gather_dp_groups(
            groups_flat=self.wrapper.bit16_groups_flat,
            partitioned_param_groups=self.wrapper.parallel_partitioned_bit16_groups,
            dp_process_group=self.wrapper.real_dp_process_group,
            start_alignment_factor=self.wrapper.nccl_start_alignment_factor,
            allgather_bucket_size=self.wrapper.allgather_bucket_size,
        )


class Stage3(Stage):
    """Stage 3: each rank holds one padded, equal slice of every parameter."""

    def shards(self) -> Iterator[Shard]:
        for sub_group, parameters in enumerate(self.wrapper.fp16_groups):
            masters = self.wrapper.fp32_partitioned_groups_flat[sub_group]
            weights = self.wrapper.fp16_partitioned_groups_flat[sub_group]
            for parameter in parameters:
                _, start, _ = self.wrapper.grad_position[self.wrapper.get_param_id(parameter)]
                offset, local = self.local_range(parameter)
                yield Shard(parameter, offset, local.numel(), masters, weights, start)

    def gradient(self, shard: Shard) -> torch.Tensor | None:
        if shard.masters.grad is not None:
            return super().gradient(shard)
        # Without offload a sub-group's gradients are joined only when its turn comes.
        sub_group, _, _ = self.wrapper.grad_position[self.wrapper.get_param_id(shard.parameter)]
        ids = [id(parameter) for parameter in self.wrapper.fp16_groups[sub_group]]
        index = ids.index(id(shard.parameter))
        return self.wrapper.averaged_gradients[sub_group][index][: shard.length]

    def local_range(self, parameter: Any) -> tuple[int, torch.Tensor]:
        offset = self.rank * parameter.partition_numel()
        # The slice leaves out the padding behind the parameter's end.
        return offset, parameter.ds_tensor.data[: max(0, parameter.ds_numel - offset)]

    def weight_handle(self, parameter: Any) -> torch.Tensor:
        # Every gather and prefetch starts from it.
        return parameter.ds_tensor

    def end_accumulation(self) -> None:
        self.wrapper._pre_step()

    def publish_weights(self) -> None:
        # Gathered copies are stale now.
        self.wrapper.parameter_offload.partition_all_parameters()
        self.wrapper.invalidate_secondary_tensor()
        persistent = self.wrapper.persistent_parameters
        if persistent:
            persistent[0].all_gather(persistent)


STAGES: dict[int, type[Stage]] = {0: Stage0, 1: Stage1And2, 2: Stage1And2, 3: Stage3}
