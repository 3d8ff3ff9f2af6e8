"""The VAE in tiles, in bf16, in parts and recomputed, against diffusers' own."""

import pytest
import torch
from diffusers import AutoencoderKLWan

from dstrainer import UserError
from dstrainer.models.video.options import ModelOptions
from dstrainer.models.video.vae import Vae
from dstrainer.models.wan.causal_vae import VaeStream

# With the pixels to a latent.
STYLES = {"wan": 8, "wan-2.2": 16}


def ours(demo, style="wan", **changes):
    options = ModelOptions(model=str(demo / style), **changes)
    return Vae(options.part("vae"), options)


class Stock:
    """diffusers' VAE, with the normalisation that its pipelines apply."""

    def __init__(self, demo, style, dtype=torch.float32):
        self.vae = AutoencoderKLWan.from_pretrained(demo / style / "vae", torch_dtype=dtype).requires_grad_(False)
        self.mean = torch.tensor(self.vae.config.latents_mean).view(-1, 1, 1, 1)
        self.std = torch.tensor(self.vae.config.latents_std).view(-1, 1, 1, 1)

    def encode(self, pixels):
        return (self.vae.encode(pixels.to(self.vae.dtype)).latent_dist.mode().float() - self.mean) / self.std

    def decode(self, latents):
        return self.vae.decode((latents * self.std + self.mean).to(self.vae.dtype)).sample.float()


def noise(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 2 - 1


@pytest.mark.parametrize("style", STYLES)
def test_tiles_in_bf16_are_those_of_diffusers(demo, style):
    stride = STYLES[style]
    vae = ours(demo, style, vae_precision="bf16", vae_tile=4 * stride)
    stock = Stock(demo, style, torch.bfloat16)
    pixels = noise(1, 3, 5, 2 * stride, 6 * stride)
    whole = stock.encode(pixels)
    # It measures the encoder's tiles in patches, of which 8 make a latent in both styles.
    stock.vae.enable_tiling(32, 32, 24, 24)
    latents = stock.encode(pixels)
    assert not torch.equal(latents, whole)
    assert torch.equal(vae.encode(pixels), latents)
    stock.vae.enable_tiling(4 * stride, 4 * stride, 3 * stride, 3 * stride)
    assert torch.equal(vae.decode(latents), stock.decode(latents))


def test_each_setting_has_its_own_cache_entries_and_the_default_has_those_of_before(demo):
    settings = [{}, {"vae_precision": "bf16"}, {"vae_tile": 16}, {"vae_tile": 32}]
    settings.append({"vae_precision": "bf16", "vae_tile": 32})
    digests = [ours(demo, **each).digest for each in settings]
    assert len(set(digests)) == len(settings)
    assert digests[0] == ours(demo).component.digest


@pytest.mark.parametrize("tile", [8, 20])
def test_a_tile_must_be_whole_latents(demo, tile):
    with pytest.raises(UserError, match=r"task\.vae_tile.*a multiple of 8, and at least 16"):
        ours(demo, vae_tile=tile)


def gradient_and_saved_bytes(decode, latents):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    latents = latents.clone().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        pixels = decode(latents)
    (gradient,) = torch.autograd.grad(pixels, latents, noise(*pixels.shape))
    return gradient, sum(storages.values())


@pytest.mark.parametrize(("style", "clips", "tile"), [("wan", 1, None), ("wan-2.2", 2, None), ("wan", 1, 32)])
def test_the_recomputed_decoder_gives_the_same_gradient_and_keeps_less(demo, style, clips, tile):
    vae = ours(demo, style, vae_tile=tile)
    stock = Stock(demo, style)
    if tile:
        stock.vae.enable_tiling(32, 32, 24, 24)
    latents = noise(clips, vae.channels, 3, 2, 5 if tile else 2)
    expected, plain_bytes = gradient_and_saved_bytes(stock.decode, latents)
    actual, kept_bytes = gradient_and_saved_bytes(vae.decode, latents)
    assert expected.abs().min() > 0
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5 * expected.abs().max())
    assert kept_bytes < plain_bytes / 3


@pytest.mark.parametrize("style", STYLES)
def test_a_video_in_parts_is_as_the_whole(demo, style):
    vae = ours(demo, style)
    stock = Stock(demo, style)
    pixels = noise(1, 3, 9, 16, 16)
    latents = stock.encode(pixels)
    encoder = VaeStream(vae)
    decoder = VaeStream(vae)
    encoded = torch.cat([encoder.encode(part) for part in pixels.split([5, 4], 2)], 2)
    decoded = torch.cat([decoder.decode(part) for part in latents.split([1, 2], 2)], 2)
    torch.testing.assert_close(encoded, latents, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(decoded, stock.decode(latents))
