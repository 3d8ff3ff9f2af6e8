"""Latents that were encoded elsewhere: a file for each row of a manifest, named by the row's number from 0."""

import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from dstrainer.data.bucket_order import mixture_of
from dstrainer.data.video.dataset import Part, digest_of
from dstrainer.errors import UnreadableSample, UserError
from dstrainer.models.wan.modalities import MODALITIES


def modality_prompt_file(latents: str) -> Path:
    """The embedding of the modality's prompt that comes with a folder of latents."""
    return Path(latents).expanduser().absolute() / "flow_ctx_fixed.safetensors"


def read_modality_prompt(path: Path, prompt_shape: Sequence[int]) -> Tensor:
    return _read(path, emb=tuple(prompt_shape))[0]


def embedding_file_bytes(embedding: Tensor) -> bytes:
    """A file that `read_modality_prompt` reads."""
    return save({"emb": embedding.contiguous()})


class PrecomputedLatents:
    """A data set of such files. The shapes are those of a sample's latents and of its padded prompt."""

    def __init__(
        self,
        parts: Sequence[Part],
        latent_shape: Sequence[int],
        prompt_shape: Sequence[int],
        modality_prompt_of: Callable[[Part], Any],
    ) -> None:
        self._latent_shape = tuple(latent_shape)
        self._prompt_shape = tuple(prompt_shape)
        self._entries: list[tuple[Part, int]] = []
        self._modality_prompts: dict[str | None, Any] = {}
        for part in parts:
            if part.latents is None:
                raise UserError(
                    f"{part.path} has no `latents`, and another data set has. Give them for all, or for none."
                )
            self._entries += [(part, number) for number in range(len(part.rows))]
            self._modality_prompts[part.latents] = modality_prompt_of(part)
        self.mixture = mixture_of([len(part.rows) for part in parts], [part.weight for part in parts])
        self.fingerprint = digest_of((part.columns, part.rows[number].name) for part, number in self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> dict[str, Any]:
        part, number = self._entries[index]
        shapes = {"rgb": self._latent_shape, "flow": self._latent_shape, "prompt_emb": self._prompt_shape}
        rgb, auxiliary, prompt = _read(Path(str(part.latents)).expanduser() / f"{number:07d}.safetensors", **shapes)
        return {
            "seed": random.getrandbits(62),
            "cut": None,
            "rgb": rgb,
            "auxiliary": auxiliary,
            "prompt": prompt,
            "modality": MODALITIES.index(part.columns[1]),
            "modality_prompt": self._modality_prompts[part.latents],
        }


def _read(path: Path, **shapes: tuple[int, ...]) -> list[Tensor]:
    """Read the tensors that `shapes` names."""
    try:
        stored = load_file(path)
    except (OSError, SafetensorError) as error:
        raise UnreadableSample(f"{path} cannot be read: {error}.") from None
    return [_checked(path, key, stored.get(key), shape) for key, shape in shapes.items()]


def _checked(path: Path, name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    """Return the tensor in fp32 and without a batch dimension, if it has the shape."""
    if tensor is None:
        raise UnreadableSample(f"{path} has no tensor {name}.")
    if tensor.dim() > len(shape):
        tensor = tensor.squeeze(0)
    is_shorter_prompt = len(shape) == tensor.dim() == 2 and tensor.shape[1] == shape[1] and len(tensor) < shape[0]
    if tensor.shape != shape and not is_shorter_prompt:
        raise UnreadableSample(f"{path}: {name} is {tuple(tensor.shape)}, and the task's sizes give {shape}.")
    return tensor.float()
