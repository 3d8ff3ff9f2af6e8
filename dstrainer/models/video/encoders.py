"""The frozen encoders. Each loads on first use, outside DeepSpeed, and works on the device of its input."""

import logging
import socket
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from dstrainer.models.pretrained_files import Component
from dstrainer.models.sharded_loading import load_transformers
from dstrainer.models.video.options import ModelOptions
from dstrainer.utils.devices import computes_in_bf16
from dstrainer.utils.disk_cache import cache_lock, cache_path

logger = logging.getLogger(__name__)


class FrozenEncoder(ABC):
    """A model that is not trained, and loads on first use.

    With `offload` it is on the device only while it is in use. A pickled copy has not loaded it.
    """

    bytes_per_parameter = 4

    def __init__(self, component: Component, *, offload: bool = False) -> None:
        self.component = component
        self.offload = offload
        self._module: Any = None
        self._users = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_module": None, "_users": 0}

    @abstractmethod
    def load(self, device: torch.device) -> nn.Module:
        """Load the module with its weights, in the dtype that suits `device`."""

    @abstractmethod
    def build_from_config(self) -> nn.Module:
        """Build the module without reading its weights."""

    @abstractmethod
    def encode_each(self, inputs: Sequence[Any], device: torch.device) -> list[Tensor]:
        """Encode the inputs on the device, to one tensor each."""

    @property
    def digest(self) -> str:
        """A digest of all that its results depend on."""
        return self.component.digest

    @contextmanager
    def on(self, device: torch.device) -> Iterator[Any]:
        """Yield the module, which stays on the device until the outermost such block ends."""
        if self._module is None:
            logger.info("Loading %s.", self.component)
            # The moment of loading depends on the cache, and must not change what dropout draws.
            with torch.random.fork_rng([]), cache_lock(cache_path("loading", socket.gethostname())):
                self._module = self.load(device).requires_grad_(False).eval().to(device)
        self._users += 1
        try:
            yield self._module.to(device)
        finally:
            self._users -= 1
            if self.offload and not self._users:
                self._module.to("cpu")

    def device_bytes(self) -> int:
        """The memory that its weights take on the device."""
        with torch.device("meta"):
            module = self.build_from_config()
        return self.bytes_per_parameter * sum(parameter.numel() for parameter in module.parameters())


class FrozenTransformer(FrozenEncoder):
    """An encoder from transformers: in bf16 on a GPU that has it, and otherwise in fp32."""

    class_name: str
    may_lack: Sequence[str] = ()
    bytes_per_parameter = 2

    def load(self, device: torch.device) -> nn.Module:
        import transformers

        dtype = torch.bfloat16 if computes_in_bf16(device) else torch.float32
        return load_transformers(getattr(transformers, self.class_name), self.component, dtype, self.may_lack)

    def build_from_config(self) -> nn.Module:
        import transformers

        model_class = getattr(transformers, self.class_name)
        return model_class(model_class.config_class.from_dict(self.component.config))


class PromptEncoder(FrozenTransformer):
    """A text encoder with its tokenizer, on at most `length` tokens."""

    def __init__(self, component: Component, tokenizer_files: Component, options: ModelOptions) -> None:
        super().__init__(component, offload=options.offload_encoders)
        self.options = options
        self.length = options.text_length
        self._tokenizer_files = tokenizer_files

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "tokenizer"}

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        files = self._tokenizer_files
        files.read_json("tokenizer_config.json")
        with files.loading("tokenizer"):
            return AutoTokenizer.from_pretrained(files.folder("*"))

    @cached_property
    def digest(self) -> str:
        digest = xxhash.xxh3_64(f"{self.component.digest} {self.length}".encode())
        for path in sorted(self._tokenizer_files.folder("*").glob("[!.]*")):
            if path.is_file():
                digest.update(path.read_bytes())
        return digest.hexdigest()
