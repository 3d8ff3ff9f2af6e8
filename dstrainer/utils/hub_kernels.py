"""Keep libraries from downloading and running kernels from the Hugging Face hub, unless the user asks for them.

The switch is transformers' own variable, whose default is YES. Setting it stops transformers from swapping a model's
layers for hub kernels. These ignore it and call `kernels.get_kernel`, so that function is made to obey it as well:
an attention implementation named in a model's config.json, RWKV and a few other models, and bitsandbytes when it is
imported on a CPU with AVX-512 BF16.
"""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from dstrainer.errors import UserError

_VARIABLE = "USE_HUB_KERNELS"
_TRUE_VALUES = ("1", "ON", "TRUE", "Y", "YES")


@functools.cache
def make_hub_kernels_opt_in() -> None:
    """Turn hub kernels off for this process and its children, unless USE_HUB_KERNELS is set already."""
    os.environ.setdefault(_VARIABLE, "NO")
    if "kernels" not in sys.modules:
        # Importing it here would be slow, and would freeze the HF_* variables before a program has set them.
        sys.meta_path.insert(0, _KernelsFinder())
        return
    _guard_package(sys.modules["kernels"])
    # transformers has taken its own reference by now.
    integration: Any = sys.modules.get("transformers.integrations.hub_kernels")
    if hasattr(integration, "get_kernel_hub"):
        integration.get_kernel_hub = _guarded(integration.get_kernel_hub)


def require_opt_in(repo_id: str) -> None:
    """Refuse the hub kernel `repo_id` unless the user has asked for hub kernels."""
    if os.environ.get(_VARIABLE, "NO").upper() not in _TRUE_VALUES:
        raise UserError(f"{repo_id} is code from the hub. Set {_VARIABLE}=YES to let dstrainer download and run it.")


class _KernelsFinder:
    """Guards the `kernels` package when it is first imported."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "kernels":
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _KernelsLoader(name, spec.loader.path)
        return spec


class _KernelsLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _guard_package(module)


def _guard_package(package: Any) -> None:
    # A user's own kernels.py is none of our business.
    if hasattr(package, "LayerRepository"):
        package.get_kernel = _guarded(package.get_kernel)


def _guarded(get_kernel: Callable[..., ModuleType]) -> Callable[..., ModuleType]:
    @functools.wraps(get_kernel)
    def get_kernel_if_asked(repo_id: str, *arguments: Any, **keywords: Any) -> ModuleType:
        require_opt_in(repo_id)
        return get_kernel(repo_id, *arguments, **keywords)

    return get_kernel_if_asked
