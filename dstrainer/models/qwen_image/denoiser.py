"""How Qwen-Image's transformer is fed: a token for each patch of the latents, and a mask of the prompt's tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from dstrainer.api.task import BuildContext
from dstrainer.models.pretrained_files import Component
from dstrainer.models.sharded_loading import load_diffusers
from dstrainer.models.video.family import Denoiser

# A patch's side, in latent pixels.
PATCH = 2


@dataclass
class QwenImageDenoiser(Denoiser):
    files: Component

    def load(self, context: BuildContext, quantize: str | None) -> tuple[nn.Module, list[nn.Module]]:
        from diffusers import QwenImageTransformer2DModel

        return load_diffusers(QwenImageTransformer2DModel, self.files, context, quantize=quantize), []

    def velocity(
        self, transformer: Any, inputs: Mapping[str, Tensor], x_t: Tensor, t: Tensor, prompt: Tensor
    ) -> Tensor:
        patches = nn.functional.pixel_unshuffle(x_t.squeeze(2), PATCH)
        batch_size, _, rows, columns = patches.shape
        dtype = transformer.txt_norm.weight.dtype
        tokens = transformer(
            hidden_states=patches.flatten(2).transpose(1, 2).to(dtype),
            timestep=t,
            encoder_hidden_states=prompt.to(dtype),
            # Padding is all zeros, which a token never is after the text encoder's last norm.
            encoder_hidden_states_mask=(prompt != 0).any(dim=2),
            img_shapes=[[(1, rows, columns)]] * batch_size,
            return_dict=False,
        )[0]
        predicted = tokens.float().transpose(1, 2).unflatten(2, (rows, columns))
        return nn.functional.pixel_shuffle(predicted, PATCH).unsqueeze(2)
