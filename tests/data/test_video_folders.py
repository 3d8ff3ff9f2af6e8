"""Other trainers' folders as they are, and how clips are cut from what is in them."""

import json
import random

import numpy as np
import pytest
import torch
from PIL import Image

from dstrainer import UnreadableSample, UserError
from dstrainer.data.bucket_order import BucketedOrder
from dstrainer.data.video.clip_sampler import ClipSampler
from dstrainer.data.video.dataset import ClipSet, Part
from dstrainer.data.video.manifest import read_rows
from dstrainer.data.video.options import Clips
from dstrainer.data.video.paired_files import with_masks_from
from dstrainer.models.wan.modalities import MODALITIES
from videos import numbered, numbers_of, write_video


def folder_of(root, files):
    """Empty files by name, or files with their text, bytes or JSON."""
    for name, content in (files if isinstance(files, dict) else dict.fromkeys(files, "")).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


def described(root, rows):
    """Each row's name and prompt, and its other files within `root`."""
    result = []
    for row in rows:
        others = {column: path for column, path in row.files.items() if column != "video"}
        others |= {"mask": row.mask} if row.mask else {}
        result.append((row.name, row.prompt, {key: path.removeprefix(f"{root}/") for key, path in others.items()}))
    return result


def clips(path, length=9, *, run_version=3, **options):
    part = Part(path, read_rows(path, run_version=run_version))
    return ClipSet([part], ClipSampler((length, 32, 32), 16, 4, Clips(**options)), lambda clip: clip)


def write_frames(folder, frames):
    folder.mkdir(parents=True)
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / f"frame_{number}.png")


@pytest.mark.parametrize("given", [".", "captions.json"])
def test_a_diffusion_pipe_folder(tmp_path, given):
    folder_of(tmp_path, ["a.mp4", "b.jpg", "c.mp4", "masks/a.png", "masks/b.png", "masks/notes.txt"])
    captions = {"a.mp4": ["a cat", "a  small\ncat"], "b.jpg": "a dog"}
    folder_of(tmp_path, {"captions.json": captions, "a.txt": "overruled", "c.txt": "a cow"})
    assert described(tmp_path, read_rows(tmp_path / given)) == [
        ("a.mp4", "a cat", {"mask": "masks/a.png"}),
        ("a.mp4", "a small cat", {"mask": "masks/a.png"}),
        ("b.jpg", "a dog", {"mask": "masks/b.png"}),
        ("c.mp4", "a cow", {}),
    ]
    assert [row.name for row in read_rows(tmp_path, captions=False)] == ["a.mp4", "b.jpg", "c.mp4"]


CAPTIONS = {"clips/a.mp4": ["un café"]}


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(CAPTIONS, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(CAPTIONS, ensure_ascii=False).encode("utf-16"),
        json.dumps(CAPTIONS, ensure_ascii=False).encode("cp1252"),
        {"clips\\a.mp4": ["un cafe\u0301"]},
        {"./clips/a": ["un café", " "]},
        [{"video": "clips/a.mp4", "prompt": "un café"}],
    ],
    ids=["bom", "utf-16", "cp1252", "backslash", "no suffix", "rows"],
)
def test_captions_json_as_people_save_it(tmp_path, content):
    folder_of(tmp_path, {"clips/a.mp4": "", "captions.json": content})
    assert described(tmp_path, read_rows(tmp_path)) == [("clips/a.mp4", "un café", {})]


@pytest.mark.parametrize("name", ["metadata.csv", "metadata_control.csv"])
def test_a_diffsynth_folder(tmp_path, caplog, name):
    folder_of(tmp_path, ["a.mp4", "a_softedge.mp4", "forgotten.mp4"])
    folder_of(tmp_path, {name: "video,prompt,control_video\na.mp4,a cat,a_softedge.mp4\n"})
    assert described(tmp_path, read_rows(tmp_path)) == [("a.mp4", "a cat", {})]
    assert "does not list 1 of its folder's files, such as forgotten.mp4" in caplog.text
    rows = read_rows(tmp_path, partners=["control", "depth"])
    assert described(tmp_path, rows) == [("a.mp4", "a cat", {"control": "a_softedge.mp4"})]


def test_the_plain_metadata_csv_goes_first_and_the_others_are_named(tmp_path, caplog):
    folder_of(tmp_path, {"metadata.csv": "video,prompt\na.mp4,x\n", "metadata_vace.csv": "video,prompt\nb.mp4,y\n"})
    assert [row.name for row in read_rows(tmp_path)] == ["a.mp4"]
    assert "metadata_vace.csv is not read" in caplog.text


@pytest.mark.parametrize("name", ["control", "Control Videos", "control_video"])
def test_a_folder_of_control_videos_is_never_trained_on(tmp_path, caplog, name):
    folder_of(tmp_path, {"videos/a.mp4": "", "videos/a.txt": "a cat", f"{name}/a.webm": ""})
    assert described(tmp_path, read_rows(tmp_path)) == [("videos/a.mp4", "a cat", {})]
    assert "control videos, which this task does not use" in caplog.text
    rows = read_rows(tmp_path, partners=["control"])
    assert described(tmp_path, rows) == [("videos/a.mp4", "a cat", {"control": f"{name}/a.webm"})]


@pytest.mark.parametrize("modality", MODALITIES)
def test_nor_is_a_folder_of_any_modality(tmp_path, modality):
    folder_of(tmp_path, {"a.mp4": "", "a.txt": "a cat", f"{modality}/a.mp4": ""})
    assert described(tmp_path, read_rows(tmp_path)) == [("a.mp4", "a cat", {})]


def test_captioned_clips_of_masks_are_clips(tmp_path):
    folder_of(tmp_path, {"hats/top.mp4": "", "masks/venice.mp4": "", "masks/venice.txt": "a mask"})
    assert [row.name for row in read_rows(tmp_path)] == ["hats/top.mp4", "masks/venice.mp4"]


def test_a_mask_goes_to_one_clip_only_where_names_repeat(tmp_path, caplog):
    folder_of(tmp_path, ["cats/1.mp4", "dogs/1.mp4", "masks/cats/1.png", "masks/1.png"])
    assert [others for _, _, others in described(tmp_path, read_rows(tmp_path))] == [{"mask": "masks/cats/1.png"}, {}]
    assert "1 of 2 files are named like no clip" in caplog.text


def test_a_given_folder_of_masks_may_lie_among_the_clips_under_any_name(tmp_path):
    data = folder_of(tmp_path / "data", ["a.mp4", "mattes/a.png"])
    (tmp_path / "link").symlink_to(data / "mattes")
    rows = with_masks_from(tmp_path / "link", read_rows(data))
    assert described(tmp_path, rows) == [("a.mp4", "", {"mask": "link/a.png"})]


def test_a_musubi_tuner_jsonl_with_paths_from_the_working_directory(tmp_path, monkeypatch):
    write_frames(tmp_path / "set" / "frames", numbered(13))
    write_video(tmp_path / "set" / "a.mp4", numbered(9))
    rows = [
        {"video_path": "set/a.mp4", "caption": "a file", "num_repeats": 3},
        {"video_path": "set/frames/", "caption": "a folder"},
        {"image_path": "set/frames/frame_7.png", "caption": "an image", "num_repeats": None},
    ]
    path = tmp_path / "set" / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.chdir(tmp_path)
    data = clips(path, 13, frames="rate", fps=16)
    assert [(clip.row.prompt, clip.row.repeats, numbers_of(clip.pixels())) for clip in map(data.cut, range(3))] == [
        ("a file", 3, list(range(9))),
        ("a folder", 1, list(range(13))),
        ("an image", 1, [7]),
    ]


@pytest.mark.parametrize(("cell", "repeats"), [("3", 3), ("3.0", 3), ("3,0", 3), (" 12 ", 12), ("", 1)])
def test_repeats_as_spreadsheets_write_them(tmp_path, cell, repeats):
    folder_of(tmp_path, {"m.csv": f"video;Num Repeats\na.mp4;{cell}\n"})
    assert read_rows(tmp_path / "m.csv")[0].repeats == repeats


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"captions.json": '{"a.mp4": ["x"],\n}'}, r"captions.json, line \d: not valid JSON"),
        ({"captions.json": '{"a.mp4": ["x"], "a.mp4": ["y"]}'}, "the key 'a.mp4' occurs twice"),
        ({"captions.json": {"a.mp4": {"text": "x"}}}, "'a.mp4' has {'text': 'x'}, which is not text"),
        ({"captions.json": {"D:/set/a.mp4": ["x"]}}, "names none of the clips beside it"),
        ({"captions.json": '{"a.mp4": ' + "[" * 100_000}, "nests deeper than 64 levels"),
        ({"metadata.csv": "id,size\n1,2\n"}, "has no header.*If metadata.csv is not the list.*rename it"),
        ({"metadata.csv": "video\na.mp4\n", "metadata.jsonl": ""}, "has both metadata.csv and metadata.jsonl"),
        ({"masks/a.png": "", "masks/a.jpg": ""}, "Both .*a.jpg and .*a.png are named like"),
        ({"masks/a.png": "", "masks/a.txt": "x"}, "a.png is named like .*a.mp4, but its folder has captions"),
        *(
            ({"metadata.csv": f"video,num_repeats\na.mp4,{cell}\n"}, f"line 2: num_repeats is '{cell}'")
            for cell in ("0", "1.5", "1.000", "-1", "twice")
        ),
    ],
)
def test_what_is_wrong_or_ambiguous_in_a_folder_is_named(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        read_rows(folder_of(tmp_path, {"a.mp4": ""} | files))


def test_a_folder_of_frames_is_one_clip_if_the_folder_has_the_caption(tmp_path):
    write_frames(tmp_path / "take.1", numbered(13))
    write_frames(tmp_path / "photos", numbered(2))
    folder_of(tmp_path, {"take.1.txt": "a take", "take.txt": "another's", "take.1/info.txt": "24 fps"})
    data = clips(tmp_path, 5, stride=3)
    assert [data.cut(index).row.name for index in range(len(data))] == [
        "photos/frame_0.png",
        "photos/frame_1.png",
        "take.1",
    ]
    assert (data[2].row.prompt, numbers_of(data[2].pixels())) == ("a take", [0, 3, 6, 9, 12])


def test_a_changed_frame_changes_the_cache_key_and_one_of_another_size_is_named(tmp_path):
    write_frames(tmp_path / "a", numbered(5))
    folder_of(tmp_path, ["a.txt"])
    key = clips(tmp_path)[0].key()
    Image.new("RGB", (16, 32)).save(tmp_path / "a" / "frame_3.png")
    clip = clips(tmp_path)[0]
    assert clip.key() != key
    with pytest.raises(UnreadableSample, match=r"frame_3\.png is 16 x 32, and the first frame 32 x 32"):
        clip.pixels()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"cuts": 3}, [range(5), range(10, 15), range(20, 25)]),
        ({"cuts": 100}, [range(start, start + 5) for start in range(0, 30, 5)]),
        ({"cuts": 100, "stride": 3}, [range(0, 13, 3), range(15, 28, 3)]),
        ({"cuts": 2, "frames": "even"}, [[0, 3, 7, 10, 14], [15, 18, 22, 25, 29]]),
    ],
)
def test_several_cuts_of_a_long_video(tmp_path, options, expected):
    data = clips(write_video(tmp_path / "a.mp4", numbered(30)), 5, **options)
    assert [numbers_of(data[index].pixels()) for index in range(len(data))] == list(map(list, expected))


def test_a_random_start_stays_within_its_cut(tmp_path):
    data = clips(write_video(tmp_path / "a.mp4", numbered(16)), 5, cuts=2, random_start=True)
    starts = [{data.cut(index, variant).positions[0] for variant in range(50)} for index in range(2)]
    assert starts == [{0, 1, 2, 3}, {8, 9, 10, 11}]


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({}, 0.9),
        ({"cuts": 4}, 0.6),
        ({"random_start": True, "variants": 2}, 0.8),
        ({"cuts": 10}, None),
        ({"random_start": True}, None),
        ({"frames": "even"}, None),
    ],
)
def test_the_share_of_a_video_that_is_never_used(tmp_path, options, share):
    path = write_video(tmp_path / "a.mp4", numbered(50))
    assert clips(path, 5, **options).unused_shares.get(str(path)) == share


def test_frame_buckets_give_the_longest_length_that_fits(tmp_path):
    for name, count in {"a": 4, "b": 5, "c": 12, "d": 13, "e": 30}.items():
        write_video(tmp_path / f"{name}.mp4", numbered(count))
    Image.new("RGB", (32, 32)).save(tmp_path / "f.png")
    data = clips(tmp_path, 21, frame_buckets=[1, 5, 13])
    assert [data[index].pixels().shape[1] for index in range(len(data))] == [5, 5, 13, 21, 1]
    assert "a.mp4 is too short: it gives 4 frames" in data.left_out[0]


def test_frame_buckets_fill_the_batches_of_varied_clips(tmp_path):
    draws = random.Random(0)
    for number in range(40):
        sides = draws.choice([(18, 32), (32, 18), (24, 24)])
        write_video(tmp_path / f"{number}.mp4", np.zeros((draws.randint(17, 96), *sides, 3), np.uint8))
    part = Part(tmp_path, read_rows(tmp_path))

    def buckets_and_steps(**options):
        data = ClipSet([part], ClipSampler((81, 480, 832), 16, 4, Clips(**options)), lambda clip: clip)
        assert len(data) == 40
        return len(data.shapes), BucketedOrder(np.array(data.buckets), [], 0).steps_until(40, 0, [], 8)

    assert [
        buckets_and_steps(aspect_buckets=True),
        buckets_and_steps(aspect_buckets=True, frame_buckets=[17, 49]),
        buckets_and_steps(),
        buckets_and_steps(frame_buckets=[17, 49]),
    ] == [(26, 26), (9, 9), (15, 15), (3, 6)]


@pytest.mark.parametrize("kind", ["video", "frames"])
def test_a_moving_mask_shares_its_clips_frames_and_crop(tmp_path, kind):
    write_video(tmp_path / "a.mp4", numbered(30, 32, 64), 30)
    if kind == "frames":
        write_frames(tmp_path / "masks" / "a", numbered(30, 64, 128))
    else:
        (tmp_path / "masks").mkdir()
        write_video(tmp_path / "masks" / "a.mp4", numbered(30, 64, 128), 10)
    data = clips(tmp_path, 5, stride=2, cuts=2, random_start=True, random_crop=True)
    cuts = [data.cut(index, variant) for index in range(2) for variant in range(3)]
    assert len(data) == 2 and len({cut.box for cut in cuts}) > 2
    for cut in cuts:
        assert (cut.mask_pixels() / 1 - cut.pixels()[0]).abs().mean() < 1.5


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "I;16", "transparent"])
def test_a_mask_in_any_mode(tmp_path, mode):
    white = np.tile(np.arange(32) < 16, (32, 1))
    grey = Image.fromarray(white).convert("L")
    special = {
        "I;16": Image.fromarray(white.astype(np.uint16) * 65535),
        "transparent": Image.merge("LA", [Image.new("L", (32, 32), 255), grey]),
    }
    (tmp_path / "Masks").mkdir()
    (special.get(mode) or grey.convert(mode)).save(tmp_path / "Masks" / "a.PNG")
    Image.new("RGB", (32, 32)).save(tmp_path / "a.jpg")
    assert torch.equal(clips(tmp_path)[0].mask_pixels()[0], torch.from_numpy(white) * 255)


def test_masks_that_do_not_fit_are_named(tmp_path):
    (tmp_path / "masks").mkdir()
    for name in "abc":
        write_video(tmp_path / f"{name}.mp4", numbered(9))
    Image.new("L", (64, 32), 255).save(tmp_path / "masks" / "a.png")
    write_video(tmp_path / "masks" / "b.mp4", numbered(5))
    Image.new("L", (32, 32), 1).save(tmp_path / "masks" / "c.png")
    data = clips(tmp_path)
    assert "a.png is 64 x 32, which is not the shape of" in data.left_out[0]
    assert "b.mp4 has 5 frames" in data.left_out[1]
    with pytest.raises(UnreadableSample, match=r"c\.png is all black"):
        data[0].mask_pixels()


def test_a_run_of_version_1_reads_its_folder_as_it_began(tmp_path, caplog):
    write_video(tmp_path / "a.mp4", numbered(9))
    write_frames(tmp_path / "b", numbered(2))
    write_frames(tmp_path / "masks", numbered(1))
    folder_of(tmp_path, {"a.txt": "old", "b.txt": "frames", "captions.json": {"a.mp4": ["new", "newer"]}})
    data = clips(tmp_path, run_version=1)
    assert [data[index].row.prompt for index in range(len(data))] == ["old", "", "", ""]
    # From commit 54218d1.
    assert data.fingerprint == "6f94f38ac0bbfa27"
    assert "This run began by training on every video and image" in caplog.text
