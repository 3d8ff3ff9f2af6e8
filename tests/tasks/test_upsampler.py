"""LatentUpsampler's noise and pixel loss, in a new run and in one that began before version 3."""

import pytest
import torch
from torch.nn.functional import mse_loss

from dstrainer import UserError
from dstrainer.tasks import LatentUpsampler
from dstrainer.tasks.upsampler.task import Noise
from dstrainer.tasks.video import flow_matching
from videos import built, wan_options


def upsampler(demo, **options):
    return LatentUpsampler(**wan_options(demo, num_frames=5, channels=32, blocks=1, **options))


@pytest.mark.parametrize(("version", "steps"), [(3, [48, 49]), (1, [47, 48, 49])])
def test_noise_steps_exclude_their_end_except_in_a_run_of_version_1(demo, version, steps):
    task = upsampler(demo, noise=Noise(steps=(steps[0], 49 if version == 1 else 50)))
    task.set_run_version(version)
    times = [1 - step / 50 for step in steps]
    strengths = sorted(set(task._noise_strengths(range(50))), reverse=True)
    assert strengths == pytest.approx([5 * time / (1 + 4 * time) for time in times])


@pytest.mark.parametrize("steps", [(50, 50), (40, 51), (30, 20)])
def test_noise_steps_lie_in_the_schedule(demo, steps):
    with pytest.raises(UserError, match=r"task\.noise\.steps"):
        upsampler(demo, noise=Noise(steps=steps))


@pytest.mark.parametrize("version", [3, 1])
def test_under_noise_the_pixel_loss_is_against_clean_pixels_except_in_a_run_of_version_1(demo, version):
    task = upsampler(demo, noise=Noise(sigma=(0.5, 0.5)), latent_weight=0, pixel_weight=1)
    task.set_run_version(version)
    networks, batch = built(task)
    inputs = task.clip_data.encoded(batch)
    noisy = {}
    for name in ("small", "large"):
        noise = flow_matching.draw_noise(batch["seed"], inputs[name].shape[1:], task.device, name)
        noisy[name] = (inputs[name] + noise) / 2
    decode = task.family.vae.decode
    target = torch.stack([clip.pixels() for clip in batch["cut"]]) / 127.5 - 1
    if version == 1:
        target = decode(noisy["large"])
    with torch.no_grad():
        expected = mse_loss(decode(networks["upsampler"](noisy["small"])), target)
        assert task.loss(networks, batch).total.item() / 2 == pytest.approx(expected.item(), rel=1e-5)
