"""An import path that programs rely on. The code is in dstrainer.training.trainer."""

from dstrainer.training.trainer import Outcome, Trainer

__all__ = ["Outcome", "Trainer"]
