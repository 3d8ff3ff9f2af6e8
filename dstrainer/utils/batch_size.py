"""How a global batch divides into micro-batches."""


def accumulation_steps(samples: int, micro_batch_size: int, world_size: int) -> int:
    """The micro-batches that each rank needs to cover `samples`. The last ones may be short, or padding."""
    return -(-samples // (micro_batch_size * world_size))
