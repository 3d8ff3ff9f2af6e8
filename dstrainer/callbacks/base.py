"""An import path that programs rely on. The code is in dstrainer.api.callback."""

from dstrainer.api.callback import Callback

__all__ = ["Callback"]
