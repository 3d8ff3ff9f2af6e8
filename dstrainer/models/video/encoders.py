"""The frozen encoders. Each loads on first use, outside DeepSpeed, and works on the device of its input."""

import logging
import math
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
from dstrainer.models.quantized_linear import mark_quantizable, quantize_loaded
from dstrainer.models.sharded_loading import load_transformers
from dstrainer.models.video.options import ModelOptions
from dstrainer.tensors.quantized import quantized_weights
from dstrainer.utils.devices import computes_in_bf16
from dstrainer.utils.disk_cache import cache_lock, cache_path

logger = logging.getLogger(__name__)

# How many tensors of a block's widest size, and of its attention scores, an encoder holds at once. Counted as fp32.
_WIDE_TENSORS = 4
_SCORE_TENSORS = 3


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
                self._module = self._prepare(self.load(device), device).requires_grad_(False).eval().to(device)
        self._users += 1
        try:
            yield self._module.to(device)
        finally:
            self._users -= 1
            if self.offload and not self._users:
                self._module.to("cpu")

    def _prepare(self, module: nn.Module, device: torch.device) -> nn.Module:
        """Apply the options that hold for the module however it was loaded."""
        return module

    def _skeleton(self) -> Any:
        """The module without weights."""
        with torch.device("meta"):
            return self.build_from_config()

    def device_bytes(self) -> int:
        """The memory that its weights take on the device."""
        module = self._skeleton()
        quantized = quantized_weights(module)
        plain = sum(parameter.numel() for parameter in module.parameters() if parameter not in quantized)
        return self.bytes_per_parameter * plain + sum(weight.nbytes for weight in quantized.values())

    def working_bytes(self) -> int:
        """What it holds beside its weights while it encodes one input, if its config alone tells."""
        return 0


class FrozenTransformer(FrozenEncoder):
    """An encoder from transformers: in bf16 on a GPU that has it, and otherwise in fp32."""

    class_name: str
    may_lack: Sequence[str] = ()
    bytes_per_parameter = 2

    def load(self, device: torch.device) -> nn.Module:
        import transformers

        model_class = getattr(transformers, self.class_name)
        dtype = torch.bfloat16 if computes_in_bf16(device) else torch.float32
        return load_transformers(model_class, self.component, dtype, self.may_lack)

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
        self.quantize = options.quantize if options.quantize_text_encoder else None
        self._tokenizer_files = tokenizer_files

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "tokenizer"}

    def _prepare(self, module: nn.Module, device: torch.device) -> nn.Module:
        if self.quantize:
            quantize_loaded(module, self.quantize, device)
        return module

    def _skeleton(self) -> Any:
        module = super()._skeleton()
        if self.quantize:
            mark_quantizable(module, self.quantize)
        return module

    def working_bytes(self) -> int:
        module = self._skeleton()
        layers = [
            layer for name, layer in module.named_modules() if isinstance(layer, nn.Linear) and "head" not in name
        ]
        wide = self.length * max(layer.out_features for layer in layers)
        scores = module.config.get_text_config().num_attention_heads * self.length**2
        widened = max((math.prod(weight.shape) for weight in quantized_weights(module).values()), default=0)
        activations = torch.float32.itemsize * (_WIDE_TENSORS * wide + _SCORE_TENSORS * scores)
        return activations + self.bytes_per_parameter * widened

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
        if self.quantize:
            digest.update(self.quantize.encode())
        return digest.hexdigest()


class T5Encoder(PromptEncoder):
    """T5, on the prompt as it is."""

    class_name = "T5EncoderModel"

    @torch.no_grad()
    def encode_each(self, prompts: Sequence[str], device: torch.device) -> list[Tensor]:
        """Encode prompts to (tokens, width), without padding. One at a time, so that no result depends on the batch."""
        rows = self.tokenizer(list(prompts), max_length=self.length, truncation=True)
        with self.on(device) as encoder:
            return [encoder(torch.tensor([ids], device=device)).last_hidden_state[0] for ids in rows.input_ids]
