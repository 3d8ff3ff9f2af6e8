"""DeepSpeed's own CUDA accelerator, pointed at `torch.sim`, so that DeepSpeed takes the paths that it takes on a GPU.

DeepSpeed binds its accelerator while it is imported, so `set_accelerator` would come too late.
"""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

from simulated_device.collectives import BACKEND

_MODULE = "deepspeed.accelerator.cuda_accelerator"
_REPLACEMENTS = {
    "import torch.cuda": "import torch",
    "torch.cuda": "torch.sim",
    "'cuda": "'sim",
    "'nccl'": repr(BACKEND),
}


class _Importer:
    def find_spec(self, name, path, target=None):
        if name != _MODULE:
            return None
        original = importlib.machinery.PathFinder.find_spec(name, path)
        return importlib.util.spec_from_loader(name, self, origin=original.origin)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        source = Path(module.__spec__.origin).read_text()
        for old, new in _REPLACEMENTS.items():
            source = source.replace(old, new)
        exec(compile(source, module.__spec__.origin, "exec"), vars(module))
        _detach_from_cuda(module.CUDA_Accelerator)


def _detach_from_cuda(accelerator):
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
    from deepspeed.accelerator.real_accelerator import SUPPORTED_ACCELERATOR_LIST

    def get_op_builder(self, name):
        # The CPU's shared-memory collectives would bypass the process group.
        return CPU_Accelerator.get_op_builder(self, "NotImplementedBuilder" if "Comm" in name else name)

    SUPPORTED_ACCELERATOR_LIST.append("sim")
    # Without NVML, free memory is computed from the device's own figures.
    accelerator._init_pynvml = lambda self: None
    accelerator.op_builder_dir = CPU_Accelerator.op_builder_dir
    accelerator.create_op_builder = CPU_Accelerator.create_op_builder
    accelerator.get_op_builder = get_op_builder


def register():
    sys.meta_path.insert(0, _Importer())
    os.environ["DS_ACCELERATOR"] = "cuda"
