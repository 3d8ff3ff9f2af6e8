"""`HostAdamW8bit`, which works without the rest of dstrainer and without DeepSpeed.

The optimizers that a run can choose from are listed in `dstrainer.update.backends`.
"""

from dstrainer.optim.host_adamw import HostAdamW8bit

__all__ = ["HostAdamW8bit"]
