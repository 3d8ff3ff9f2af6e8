"""Random numbers as functions of a place in the run, so that no generator's state needs to be stored."""

import random

import numpy as np
import torch
import xxhash


def derive_seed(*place: int | str) -> int:
    """A 62-bit seed that depends on every part of `place`."""
    return xxhash.xxh3_64_intdigest(repr(place).encode()) >> 2


def seed_host(*place: int | str) -> None:
    """Seed Python's, NumPy's and torch's CPU generators from `place`."""
    seed = derive_seed(*place)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def seed_host_and_device(*place: int | str) -> None:
    """Seed the accelerator's generators from `place`, as well as the host's."""
    seed_host(*place)
    if torch.accelerator.is_available():
        torch.manual_seed(derive_seed(*place))
