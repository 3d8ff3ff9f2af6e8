"""Qwen-Image's VAE and text encoder."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dstrainer.models.video.encoders import PromptEncoder
from dstrainer.models.video.vae import Vae

# The chat that the model was trained with. The transformer sees its tokens from the prompt's first on.
_TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
_TOKENS_BEFORE_PROMPT = 34


class ImageVae(Vae):
    class_name = "AutoencoderKLQwenImage"


class TextEncoder(PromptEncoder):
    """The language model of Qwen2.5-VL, without the vision tower and the head, which no prompt reaches."""

    class_name = "Qwen2_5_VLForConditionalGeneration"

    def load(self, device: torch.device) -> nn.Module:
        return _language_model(super().load(device))

    def build_from_config(self) -> nn.Module:
        return _language_model(super().build_from_config())

    @torch.no_grad()
    def encode_each(self, prompts: Sequence[str], device: torch.device) -> list[Tensor]:
        """Encode prompts to (tokens, width), without padding. One at a time, so that no result depends on the batch."""
        chats = [_TEMPLATE.format(prompt) for prompt in prompts]
        rows = self.tokenizer(chats, max_length=_TOKENS_BEFORE_PROMPT + self.length, truncation=True)
        embeddings = []
        with self.on(device) as encoder:
            for ids in rows.input_ids:
                states = encoder(torch.tensor([ids], device=device), use_cache=False).last_hidden_state
                embeddings.append(states[0, _TOKENS_BEFORE_PROMPT:])
        return embeddings


def _language_model(whole: Any) -> nn.Module:
    return whole.model.language_model
