"""Hazards in other projects' code that are known to be harmless. They are counted apart, and fail nothing."""

import re

# Patterns for the start of a hazard's text. Keep each to one function, so that it cannot hide a fault of ours.
KNOWN_HAZARDS = [
    # ZeRO-2 with overlap_comm and no offload allocates its reduced gradients on the reduction stream, and frees them
    # while the default stream adds or flattens them. No work reuses the block too early, because the reduction stream
    # waits for the default stream before each bucket.
    r"early free: a block of a side stream still has a read by aten::add_ on the default stream"
    r" @ zero/stage_1_and_2.py:\d+ overlapping_partition_gradients_reduce_epilogue ",
    r"early free: a block of a side stream still has a read by aten::cat on the default stream"
    r" @ zero/stage_1_and_2.py:\d+ step ",
]


def is_known_hazard(text):
    return any(re.match(pattern, text) for pattern in KNOWN_HAZARDS)
