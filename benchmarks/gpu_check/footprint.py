"""Estimates of a side's peak memory, to skip a run that cannot fit. The peers' follow DeepSpeed 0.20's source."""

from dataclasses import dataclass, replace

from .workloads import GIB, Side, Workload

# DeepSpeed's default sub_group_size.
_SUB_GROUP_SIZE = 10**9
# Python, torch, the CUDA libraries, and buffers that do not grow with the model's depth.
_PROCESS_HOST_BYTES = 5 * GIB
_PROCESS_DEVICE_BYTES = 2 * GIB
# For temporaries. A layer too few costs little, and a layer too many costs the comparison.
_PEER_MARGIN = 1.08
# The logits in bf16 and fp32, their log-softmax, and gradients.
_BYTES_PER_LOGIT = 16


@dataclass(frozen=True)
class Capacity:
    """The memory that a run may take."""

    host_bytes: int
    device_bytes: int

    def shortfall(self, side: Side, workload: Workload) -> str | None:
        """Say why the side would not fit; None if it would."""
        needs = (
            ("host", host_bytes(side, workload), self.host_bytes),
            ("device", device_bytes(side, workload), self.device_bytes),
        )
        for place, needed, limit in needs:
            if needed > limit:
                return f"it needs about {needed / GIB:.1f} GiB of {place} memory, and may take {limit / GIB:.1f} GiB"
        return None

    def deepest(self, sides: list[Side], workload: Workload) -> Workload:
        """Cut the model to the most layers at which all sides fit, or to one if they never do."""
        while workload.layers > 1 and any(self.shortfall(side, workload) for side in sides):
            workload = replace(workload, layers=workload.layers - 1)
        return workload


def host_bytes(side: Side, workload: Workload) -> int:
    if side.is_ours:
        # Half a master, a 16-bit gradient and two 8-bit moments, and a little for their scales and for staging.
        return _PROCESS_HOST_BYTES + int(6.5 * workload.parameters)
    return _PROCESS_HOST_BYTES + int(_PEER_MARGIN * _peer_buffer_bytes(side, workload))


def _peer_buffer_bytes(side: Side, workload: Workload) -> int:
    count = workload.parameters
    total = 8 * count  # Two fp32 moments, which are not pinned.
    if side.stage == 2:
        # Masters and gradients in fp32; outgoing weights and accumulated gradients in bf16.
        return total + 2 * _pinned(4 * count) + 2 * _pinned(2 * count)
    for size in _sub_groups(workload):
        total += _pinned(4 * size)  # Masters.
        if side.trainer == "Reflow":
            total += 2 * _pinned(2 * size)  # Two bf16 gradient buffers.
        else:
            total += _pinned(4 * size)  # fp32 gradients.
    if side.trainer != "Reflow":
        total += _pinned(2 * count)  # Accumulated gradients.
    return total


def device_bytes(side: Side, workload: Workload) -> int:
    weights = 2 * workload.parameters
    tokens = workload.micro_batch_size * workload.seq_len
    layer_inputs = 2 * tokens * workload.hidden_size * workload.layers
    largest_gradient = 2 * max(workload.tensor_sizes)
    training = weights + layer_inputs + 2 * largest_gradient
    if side.is_ours:
        return _PROCESS_DEVICE_BYTES + training
    training += _BYTES_PER_LOGIT * tokens * workload.vocab_size
    # Stock ZeRO-2 clones the weights on the device as it starts.
    starting = 2 * weights if side.stage == 2 else weights
    return _PROCESS_DEVICE_BYTES + max(starting, training)


def _pinned(size: int) -> int:
    """torch rounds a pinned block up to a power of two."""
    return 1 << (size - 1).bit_length()


def _sub_groups(workload: Workload) -> list[int]:
    sizes = [0]
    for size in workload.tensor_sizes:
        if sizes[-1] >= _SUB_GROUP_SIZE:
            sizes.append(0)
        sizes[-1] += size
    return sizes
