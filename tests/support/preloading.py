"""Import what a run needs once, for a process that goes on to make many runs or to fork their ranks."""

import contextlib
import gc
import importlib

FOR_ANY_RUN = [
    "deepspeed",
    # DeepSpeed imports it as it starts an engine, and it brings torch's compiler along.
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "bitsandbytes.optim",
    "transformers.models.llama.modeling_llama",
    "dstrainer.training.trainer",
    "dstrainer.models.causal_lm",
]


def preload(modules=FOR_ANY_RUN):
    """Import the modules that are installed, and hide their objects from the garbage collector.

    DeepSpeed collects garbage as it starts an engine, and walking those objects takes longer than a tiny run.
    """
    gc.disable()
    for name in modules:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(name)
    gc.freeze()
    gc.enable()
