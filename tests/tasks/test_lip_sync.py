"""Distill's lip sync: the sound's features, the mask, the reward, and dubbing."""

import math
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import interpolate
from transformers import Wav2Vec2Config, Wav2Vec2FeatureExtractor, Wav2Vec2Model

from dstrainer import UserError
from dstrainer.data.video.encode import as_mp4, to_bytes
from dstrainer.models.pretrained_files import Component
from dstrainer.tasks import Distill
from dstrainer.tasks.distill.options import Causal, LipSync
from dstrainer.tasks.distill.rollout import Conditions, roll_out
from dstrainer.tasks.distill.speech import SpeechEncoder
from dstrainer.tasks.video import flow_matching
from dstrainer.tasks.video.options import Request
from lip_sync import SAMPLES_PER_FRAME, noisy_sound, speakers, write_footage, write_mask
from videos import built, frames_in, numbered

CPU = torch.device("cpu")


def lips(demo, style="wan", *, lip_sync=None, **options):
    lip_sync = LipSync(enabled=True, encoder=str(demo / "wav2vec2"), **(lip_sync or {}))
    return Distill(**speakers(demo, style, lip_sync=lip_sync, **options))


def test_all_features_are_wav2vec2s_14_outputs_at_the_frame_rate(demo, tmp_path):
    model = Wav2Vec2Model(Wav2Vec2Config.from_pretrained(demo / "wav2vec2", num_hidden_layers=12)).eval()
    model.save_pretrained(tmp_path)
    sound = noisy_sound(9) / np.float32(32768)
    normalised = Wav2Vec2FeatureExtractor()(sound, sampling_rate=16_000, return_tensors="pt").input_values
    resampled = interpolate(model.feature_extractor(normalised), 9, mode="linear", align_corners=True)
    outputs = []
    for layer in model.encoder.layers:
        layer.register_forward_pre_hook(lambda _, inputs: outputs.append(inputs[0]))
    last = model.encoder(model.feature_projection(resampled.transpose(1, 2))[0]).last_hidden_state
    by_frame = torch.cat([last, *outputs, last], 2)[0]

    encoder = SpeechEncoder(Component(str(tmp_path), "--encoder"), all_layers=True)
    (features,) = encoder.encode_each([(torch.from_numpy(sound), 9, 4)], CPU)
    assert encoder.width == 14 * 32
    expected = by_frame[[0, 0, 0, *range(9)]].view(3, 4 * 14 * 32)
    torch.testing.assert_close(features, expected, atol=2e-3, rtol=0)


def first_conditions(task):
    batch = task.collate([task.train_data()[0]])
    return task.clip_data.conditions(task.clip_data.encoded(batch)), batch["cut"][0]


def test_a_mask_image_hides_its_black_and_a_cache_of_other_options_is_not_used(demo, tmp_path):
    cache = str(tmp_path / "cache")
    boxed, _ = first_conditions(lips(demo, cache=cache))
    image = write_mask(tmp_path / "mask.png", side=256, mode="RGB")
    task = lips(demo, cache=cache, lip_sync={"mask_image": image, "features": "all"})
    conditions, clip = first_conditions(task)

    assert conditions.channels[0, 16, 0].tolist() == [[0, 0, 0, 0], [0, 0, 0, 0], [1, 0, 0, 0], [1, 1, 1, 1]]
    hidden = clip.pixels() / 127.5 - 1
    hidden[:, :, 24:] = 0
    hidden[:, :, 16:, :8] = 0
    torch.testing.assert_close(conditions.channels[:, 17:33], task.family.vae.encode(hidden[None]))
    assert conditions.audio.shape[2] == 3 * boxed.audio.shape[2]

    identity = task.identity()
    Image.new("1", (8, 8)).save(image)
    assert lips(demo, lip_sync={"mask_image": image}).identity() != identity


@pytest.mark.parametrize(
    ("name", "message"),
    [("white.png", "has no black"), ("text.png", "cannot be read"), ("gone.png", "gone.png"), ("a.mp4", "an image")],
)
def test_a_useless_mask_image_is_refused(demo, tmp_path, name, message):
    Image.new("L", (8, 8), 255).save(tmp_path / "white.png")
    (tmp_path / "text.png").write_text("no image")
    with pytest.raises(UserError, match=f"mask_image.*{message}"):
        lips(demo, lip_sync={"mask_image": str(tmp_path / name)}).identity()


def fixed_scores(pixels, sounds):
    return [3.0, 0.75]


def one_score(pixels, sounds):
    return 1.0


def test_the_reward_is_centred_and_then_clamped(demo):
    reward = {"scorer": "test_lip_sync.fixed_scores", "center_reward": True, "clamp_reward": (-1, 1)}
    task = lips(demo, lip_sync=reward | {"reward_scale": 0.5}, student_times=[0.999])
    networks, batch = built(task, ["student"])
    task.callbacks()[0].load_state_dict({"value": 1.0})
    loss = task.loss(networks, batch)
    weights = [math.exp(0.5 * 1), math.exp(0.5 * -0.25)]
    assert loss.metrics["reward"].item() == 3.75
    assert loss.metrics["reward_weight"].item() == pytest.approx(sum(weights))

    task.lip_sync.scorer = None
    first = task.loss(networks, {name: values[:1] for name, values in batch.items()}).total.item()
    second = loss.metrics["dmd_loss"].item() - first
    assert loss.total.item() == pytest.approx(weights[0] * first + weights[1] * second, rel=1e-4)

    task.lip_sync.scorer = "test_lip_sync.one_score"
    with pytest.raises(UserError, match="gave 1 scores for 2 clips"):
        task.loss(networks, batch)


@torch.no_grad()
def dubbed(task, student, files):
    batch = task.collate([task.requested(Request(**files))])
    return task.generate({"student": student}, batch)["video"], task.clip_data.encoded(batch)["prompt"]


def audio_of(task, start, frames=9):
    """The features of a stretch of the sound of 22 frames, after which there is silence."""
    sound = np.pad(noisy_sound(22) / np.float32(32768), (0, 3 * SAMPLES_PER_FRAME))
    stretch = torch.from_numpy(sound[start * SAMPLES_PER_FRAME : (start + frames) * SAMPLES_PER_FRAME])
    return task.clip_data.speech_encoder.encode_each([(stretch, frames, 4)], CPU)[0][None]


def pixels_of(files):
    """The video whole, and with its lower half hidden."""
    pixels = torch.from_numpy(frames_in(files["video"])).permute(3, 0, 1, 2)[None] / 127.5 - 1
    return pixels, pixels * (torch.arange(32) < 16)[:, None]


def assert_same_picture(video, pixels):
    torch.testing.assert_close(video.int(), to_bytes(pixels).int(), atol=1, rtol=0)


@pytest.mark.parametrize("style", ["wan", "wan-2.2"])
def test_dubbing_chunk_by_chunk_equals_one_rollout_on_the_whole_video(demo, tmp_path, monkeypatch, style):
    def same_noise_for_each_frame(seeds, shape, *_):
        generator = torch.Generator().manual_seed(0)
        return torch.randn(1, shape[0], 1, *shape[2:], generator=generator).expand(1, *shape)

    monkeypatch.setattr(flow_matching, "draw_noise", same_noise_for_each_frame)
    causal = Causal(enabled=True, chunk=3, window=5, positions="window")
    task = lips(demo, style, stage="diffusion", causal=causal, student_times=[0.999, 0.769])
    student = built(task)[0]["student"]
    files = write_footage(tmp_path, 22)
    video, prompt = dubbed(task, student, files)

    vae = task.family.vae
    padded = [*range(22), 21, 21, 21]
    whole, masked = (vae.encode(pixels[:, :, padded]) for pixels in pixels_of(files))
    mask = torch.zeros_like(whole[:, :1])
    mask[:, :, :, mask.shape[3] // 2 :] = 1
    channels = torch.cat([whole[:, :, :1].expand_as(whole), mask, masked, whole], 1)
    audio = torch.cat([audio_of(task, 0), audio_of(task, 8)[:, 1:], audio_of(task, 16)[:, 1:]], 1)
    with torch.no_grad():
        x = roll_out(student, Conditions(prompt, channels, audio), [0], whole.shape[1:], task.student_times, causal)
    assert_same_picture(video, vae.decode(x)[0, :, :22])


def test_without_window_positions_each_segment_gets_its_own_frames_and_sound(demo, tmp_path):
    heard = []

    def copy_the_masked_video(x, t, prompt, audio, context, image):
        heard.append(audio)
        return (x[:, :16] - x[:, 33:49]) / t

    task = lips(demo, student_times=[0.999])
    files = write_footage(tmp_path, 22)
    video, _ = dubbed(task, copy_the_masked_video, files)

    vae = task.family.vae
    masked = pixels_of(files)[1]
    first, second, last = (vae.decode(vae.encode(masked[:, :, start : start + 9]))[0] for start in (0, 9, 13))
    assert_same_picture(video, torch.cat([first, second, last[:, 5:]], 1))
    torch.testing.assert_close(heard, [audio_of(task, start) for start in (0, 9, 13)])


def test_what_is_dubbed_must_be_a_video_with_enough_sound(demo, tmp_path, caplog):
    task = lips(demo)
    with pytest.raises(UserError, match=r"--audio .* 1\.20 s are needed"):
        task.requested(Request(**write_footage(tmp_path, 30, sound_frames=10)))
    files = write_footage(tmp_path, 6, sound_frames=30)
    with pytest.raises(UserError, match="is a single picture"):
        task.requested(Request(video=write_mask(tmp_path / "face.png"), audio=files["audio"]))

    (tmp_path / "frames").mkdir()
    for number, picture in enumerate(numbered(6)):
        Image.fromarray(picture).save(tmp_path / "frames" / f"{number}.png")
    task.clips.fps = 30
    assert task.requested(Request(video=str(tmp_path / "frames"), audio=files["audio"]))["footage"].frames == 6
    assert task.playing_fps == 30
    assert "Only its first 0.20 s are used" in caplog.text


def test_a_long_video_is_encoded_without_a_copy_of_its_frames():
    frames = torch.zeros(200, 63, 63, 3, dtype=torch.uint8)
    tracemalloc.start()
    as_mp4(frames.permute(3, 0, 1, 2), 25)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < frames.numel() / 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask_image": "a.png", "mask": (0, 0, 1, 1)}, "both set"),
        ({"center_reward": True}, "needs --task.lip_sync.scorer"),
        ({"scorer": "a.b", "clamp_reward": (1, -1)}, "clamp_reward"),
        ({"scorer": "a.b", "reward_scale": math.nan}, "reward_scale"),
    ],
)
def test_refusals(demo, options, message):
    with pytest.raises(UserError, match=message):
        lips(demo, lip_sync=options)
