"""What the benchmarks train, and the sides that train it."""

from dataclasses import dataclass, field, replace

GIB = 2**30
BENCHMARKS = ("1b", "8b", "8b-cut-zero3", "8b-cut-zero2")


@dataclass(frozen=True)
class Side:
    """A trainer at a ZeRO stage. `op_builder` names the DeepSpeed op that a peer compiles on first use.

    Where a part runs dstrainer in several ways, `variant` names one, and `options` are its fields of TrainConfig.
    """

    trainer: str
    stage: int
    op_builder: str | None = None
    variant: str = ""
    options: dict = field(default_factory=dict)

    @property
    def name(self) -> str:
        name = f"{self.trainer}, ZeRO-{self.stage}"
        return f"{name}, {self.variant}" if self.variant else name

    @property
    def is_ours(self) -> bool:
        return self.trainer == "dstrainer"


SIDES = (
    Side("dstrainer", 3),
    Side("dstrainer", 2),
    Side("ZeRO-Offload", 3, "CPUAdamBuilder"),
    Side("ZeRO-Offload", 2, "CPUAdamBuilder"),
    Side("Reflow", 3, "ReflowCPUAdamBuilder"),
)


@dataclass(frozen=True)
class Workload:
    """A Llama shape and its batch. Every step trains on the same batch, so the loss must fall."""

    name: str
    layers: int
    hidden_size: int
    intermediate_size: int
    tied_embeddings: bool
    heads: int = 32
    key_value_heads: int = 8
    vocab_size: int = 128_256
    seq_len: int = 2048
    micro_batch_size: int = 1
    accumulation: int = 2
    # The first steps allocate the optimizer's state and record ZeRO-3's trace.
    warmup_steps: int = 2
    steps: int = 5
    lr: float = 2e-5
    max_grad_norm: float = 1.0
    # The rest applies only to dstrainer's runs. The first gives equal losses on a GPU, with slower attention.
    is_deterministic: bool = False
    # Whether the run ends with a checkpoint and an export.
    saves: bool = False
    # Device memory that is taken away, to make a smaller card.
    ballast_bytes: int = 0
    is_stand_in: bool = False

    @property
    def batch_size(self) -> int:
        return self.micro_batch_size * self.accumulation

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.seq_len

    @property
    def tensor_sizes(self) -> list[int]:
        """The number of elements of each parameter, in the model's order."""
        hidden = self.hidden_size
        embedding = self.vocab_size * hidden
        key_value = hidden * hidden // self.heads * self.key_value_heads
        attention = [hidden * hidden, key_value, key_value, hidden * hidden]
        feed_forward = [hidden * self.intermediate_size] * 3
        layer = [*attention, *feed_forward, hidden, hidden]
        sizes = [embedding, *(layer * self.layers), hidden]
        if not self.tied_embeddings:
            sizes.append(embedding)
        return sizes

    @property
    def parameters(self) -> int:
        return sum(self.tensor_sizes)


LLAMA_1B = Workload("Llama-3.2-1B", layers=16, hidden_size=2048, intermediate_size=8192, tied_embeddings=True, steps=7)
LLAMA_8B = Workload("Llama-3-8B", layers=32, hidden_size=4096, intermediate_size=14336, tied_embeddings=False)


def sides_of(part: str) -> list[Side]:
    if "-cut-" not in part:
        return list(SIDES)
    return [side for side in SIDES if part.endswith(f"zero{side.stage}")]


def workload_of(part: str, device_bytes: int, simulated: bool) -> Workload:
    """The part's model at its full depth."""
    workload = LLAMA_1B if part == "1b" else LLAMA_8B
    # The peers hold the whole logits, which take 4 GiB a sequence.
    if device_bytes >= 64 * GIB:
        workload = replace(workload, micro_batch_size=4)
    return stand_in_for(workload) if simulated else workload


def stand_in_for(workload: Workload) -> Workload:
    """A tiny model for the simulated device."""
    return replace(
        workload,
        is_stand_in=True,
        name=f"A tiny stand-in for {workload.name}",
        layers=workload.layers // 8,
        hidden_size=64,
        intermediate_size=192,
        heads=4,
        key_value_heads=2,
        vocab_size=256,
        seq_len=16,
        lr=1e-3,
    )
