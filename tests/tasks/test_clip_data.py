"""A task's data sets: their repeats, sizes and loss masks."""

import json
import shutil

import numpy as np
import pytest
import torch
from diffusers import WanPipeline
from PIL import Image
from torch.nn.functional import avg_pool3d

from cases import RunLog, train_here
from dstrainer import UserError
from dstrainer.tasks import Clips, DataSet, Distill, LatentUpsampler, UnifiedVideoFlow, VideoFlow
from dstrainer.tasks.motion.dataset import open_videos
from dstrainer.tasks.video import flow_matching
from dstrainer.tasks.video.options import Request
from launching import FIXTURES
from stored_runs import CONTINUE, restore
from videos import as_run, built, numbered, wan_options, write_video

# Its edges lie within latent cells, and it grows from frame to frame.
MASK = np.zeros((9, 32, 32), np.uint8)
for number, frame in enumerate(MASK):
    frame[3:21, : 5 + 3 * number] = 255
    frame[26:] = 100


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two clips with their depth, of which the first has a mask."""
    root = tmp_path_factory.mktemp("masked")
    (root / "masks" / "a").mkdir(parents=True)
    (root / "depth").mkdir()
    for seed, name in enumerate(["a.mp4", "b.mp4"]):
        write_video(root / name, np.random.default_rng(seed).integers(0, 256, (9, 32, 32, 3), np.uint8))
        shutil.copy(root / name, root / "depth")
    for number, frame in enumerate(MASK):
        Image.fromarray(frame).save(root / "masks" / "a" / f"{number}.png")
    (root / "captions.json").write_text(json.dumps({"a.mp4": ["a red square"], "b.mp4": ["a blue circle"]}))
    return root


def task_on(demo, *data_sets, task=VideoFlow, style="wan", **options):
    return task(**wan_options(demo, style, **{"data": list(data_sets), "val_data": None} | options))


def names_of(data):
    return [data.cut(index).row.name for index in range(len(data))]


def plain_masked_loss(pipeline, transformer, batch, *, keeps_first_frame):
    pixels = torch.stack([clip.pixels() for clip in batch["cut"]]) / 127.5 - 1
    config = pipeline.vae.config
    mean, std = (torch.tensor(config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    with torch.no_grad():
        x = (pipeline.vae.encode(pixels).latent_dist.mode() - mean) / std
        text = pipeline.encode_prompt(["a red square", "a blue circle"], None, False, max_sequence_length=8)[0]
    t = flow_matching.draw_times(batch["seed"], x.device, shift=5).view(2, 1, 1, 1, 1)
    noise = flow_matching.draw_noise(batch["seed"], x.shape[1:], x.device)
    x_t, timestep = (1 - t) * x + t * noise, 1000 * t.flatten()
    if keeps_first_frame:
        x_t[:, :, 0], timestep = x[:, :, 0], timestep[:, None] * torch.tensor([0, 1, 1])
    masks = torch.stack([torch.from_numpy(MASK) / 255, torch.ones(9, 32, 32)])[:, None]
    stride = 32 // x.shape[-1]
    weights = avg_pool3d(masks[:, :, [0, 0, 0, *range(9)]], (4, stride, stride))
    errors = weights * (transformer(x_t, timestep, text).sample - (noise - x)) ** 2
    return errors[:, :, int(keeps_first_frame) :].mean()


@pytest.mark.parametrize(("style", "conditioning"), [("wan", "text"), ("wan-2.2", "first_frame")])
def test_a_mask_weights_the_loss_and_its_gradient_with_a_cache_too(demo, folder, tmp_path, style, conditioning):
    options = {"conditioning": conditioning, "text_length": 8, "prompt_dropout": 0, "cache": str(tmp_path)}
    task = task_on(demo, DataSet(path=str(folder)), style=style, **options)
    networks, fresh = built(task)
    transformer = networks["transformer"]
    pipeline = WanPipeline.from_pretrained(demo / style, transformer=None)
    expected = plain_masked_loss(pipeline, transformer, fresh, keeps_first_frame=conditioning == "first_frame")
    loss = task.loss(networks, fresh).total / 2
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    gradients = (torch.autograd.grad(each, transformer.proj_out.weight) for each in (loss, expected))
    torch.testing.assert_close(*gradients)

    def loss_from_the_cache(**masks):
        data = task_on(demo, DataSet(path=str(folder), **masks), style=style, **options).train_data()
        batch = task.collate([data[0], data[1]]) | {"seed": fresh["seed"]}
        assert all(isinstance(latents, torch.Tensor) for latents in batch["latents"])
        return task.loss(networks, batch).total.item() / 2

    assert loss_from_the_cache() == pytest.approx(expected.item(), rel=1e-5)
    assert loss_from_the_cache(masks=False) > 1.1 * expected.item()


@pytest.mark.parametrize("task", [UnifiedVideoFlow, LatentUpsampler, Distill])
def test_the_other_tasks_say_that_they_take_no_mask(demo, folder, caplog, task):
    data = task_on(demo, DataSet(path=str(folder)), task=task).train_data()
    assert names_of(data) == ["a.mp4", "b.mp4"] and "loss_mask" not in data[0]
    assert f"{task.__name__} takes no loss mask" in caplog.text
    with pytest.raises(UserError, match=r"takes no loss mask.*Leave out the data set's `masks`"):
        task_on(demo, DataSet(path=str(folder), masks=str(folder / "masks")), task=task).train_data()


def test_motion_says_that_it_takes_no_mask(folder, caplog):
    assert len(open_videos(str(folder), "--task.data")) == 2
    assert "Motion uses neither" in caplog.text


def test_repeats_of_a_data_set_and_of_a_row_multiply_except_in_validation(demo, folder, tmp_path):
    path = tmp_path / "m.csv"
    path.write_text(f"video,prompt,num_repeats\n{folder}/a.mp4,x,3\n{folder}/b.mp4,y,\n")
    task = task_on(demo, DataSet(path=str(path), repeats=2), DataSet(path=str(folder)), val_data=str(path))
    first, second = f"{folder}/a.mp4", f"{folder}/b.mp4"
    assert names_of(task.train_data()) == [first] * 6 + [second] * 2 + ["a.mp4", "b.mp4"]
    assert names_of(task.val_data()) == [first, second]


def test_each_data_set_has_its_size_and_a_plan_counts_the_largest(demo, folder):
    task = task_on(demo, DataSet(path=str(folder), num_frames=1), DataSet(path=str(folder), height=48, width=64))
    data = task.train_data()
    assert [data.cut(index).pixels().shape[1:] for index in (0, 2)] == [(1, 32, 32), (9, 48, 64)]
    assert [data[index]["loss_mask"].shape[1:] for index in (0, 2)] == [(1, 4, 4), (3, 6, 8)]
    assert task.largest_batch(1)["latents"][0].shape[1:] == (3, 6, 8)
    assert task.requested(Request(prompt="x"))["latents"].shape[1:] == (3, 4, 4)


@pytest.mark.parametrize(
    ("data_set", "options", "message"),
    [
        ({"repeats": 0}, {}, "data.repeats is 0; it must be 1 or more"),
        ({"repeats": 2, "weight": 1}, {}, "1 where there are weights"),
        ({"repeats": 10**9}, {}, "make 2,000,000,000 rows, and the limit is 10,000,000"),
        ({"height": 40}, {}, "In --task.data, for .*, height is 40, which the model would crop"),
        ({"num_frames": 8}, {}, "num_frames is 8.*The nearest is 9"),
        ({"masks": "nowhere"}, {}, "data.masks is 'nowhere'; it must be a folder"),
        ({"num_frames": 5}, {"task": Distill}, "Leave out the num_frames of"),
        ({}, {"clips": Clips(cuts=0)}, "clips.cuts is 0"),
        ({}, {"clips": Clips(frame_buckets=[8])}, "A length in --task.clips.frame_buckets is 8"),
        ({}, {"clips": Clips(frame_buckets=[13])}, "at most num_frames, which is 9"),
    ],
)
def test_options_that_cannot_hold(demo, folder, data_set, options, message):
    with pytest.raises(UserError, match=message):
        task_on(demo, DataSet(path=str(folder), **data_set), **options).train_data()


def test_unused_video_and_many_lengths_are_warned_of(demo, tmp_path, caplog):
    for count in (5, 9, 13, 17, 21, 100):
        write_video(tmp_path / f"{count}.mp4", numbered(count))
    data_set = DataSet(path=str(tmp_path), num_frames=25)
    task_on(demo, data_set).train_data()
    assert f"75% of {tmp_path}/100.mp4 is never used" in caplog.text and "have 6 lengths" in caplog.text
    caplog.clear()
    task_on(demo, data_set, clips=Clips(cuts=4, frame_buckets=[5, 9, 17])).train_data()
    assert "never used" not in caplog.text and "lengths" not in caplog.text


def test_a_new_run_on_such_data_resumes_with_its_masks(demo, folder, tmp_path):
    data = [{"path": str(folder), "repeats": 2}, {"path": str(folder), "num_frames": 5, "masks": False}]
    task = wan_options(demo, data=data, val_data=None, text_length=8, cache=str(tmp_path / "cache"), preview=2)
    run = as_run("VideoFlow", task, max_steps=3)
    train_here(run | {"output_dir": tmp_path / "whole"})
    for stop in (1, None):
        train_here(run | {"output_dir": tmp_path / "parts", "stop_at_step": stop})
    whole, parts = RunLog(tmp_path / "whole"), RunLog(tmp_path / "parts")
    assert parts.column("loss") == whole.column("loss")
    assert "2 of 4 rows have a loss mask" in whole.text and "This run began" not in parts.text
    assert list(whole.folder.glob("samples/preview/**/*loss_mask*"))


def test_a_stored_run_goes_on_without_what_its_release_did_not_read(tmp_path, monkeypatch):
    stored = FIXTURES / "runs" / "54218d1" / "video"
    restore(stored, tmp_path)
    data = tmp_path / "data"
    # The same training clips as a folder, and the same validation clips with a mask.
    (data / "train").mkdir()
    for line in (data / "train.csv").read_text().splitlines()[1:]:
        name, prompt = line.split(",")
        shutil.copy(data / name, data / "train")
        (data / "train" / name).with_suffix(".txt").write_text(prompt)
    (data / "train" / "captions.json").write_text(json.dumps({f"train-{n}.mp4": ["eight"] for n in range(5)}))
    Image.fromarray(MASK[0]).save(data / "m.png")
    header, *lines = (data / "val.csv").read_text().splitlines()
    (data / "val.csv").write_text("\n".join([f"{header},mask,num_repeats", *(f"{line},m.png,?" for line in lines)]))
    monkeypatch.chdir(tmp_path)
    assert train_here(CONTINUE | {"task.data": "data/train"}) == "finished"
    today, release = RunLog(tmp_path / "run"), RunLog(stored / "continued")
    for name in ("loss", "val_loss"):
        assert today.column(name) == pytest.approx(release.column(name), rel=1e-5)
    assert "would make proper use of captions.json" in today.text
    assert "began without the column mask and num_repeats" in today.text
