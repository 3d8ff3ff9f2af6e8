"""The factor that clips a gradient."""

from dstrainer.config import ClipGuardConfig

_HARDEST_CLIP = 10.0


def clip_factor(norm: float, max_norm: float, guard: ClipGuardConfig, steps_done: int) -> float:
    """What to multiply a gradient of that norm by. A `max_norm` of 0 clips nothing."""
    if not max_norm:
        return 1.0
    threshold = max_norm
    if guard.enabled and steps_done < guard.decay_steps:
        threshold *= 1 + (guard.initial_ratio - 1) * (1 - steps_done / guard.decay_steps)
    elif guard.enabled and norm > guard.outlier_ratio * max_norm:
        threshold /= min(norm / max_norm, _HARDEST_CLIP)
    return min(1.0, threshold / (norm + 1e-6))
