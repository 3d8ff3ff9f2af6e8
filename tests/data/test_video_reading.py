"""Clips, images and manifests as they really come."""

import json
import os
import random
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

from dstrainer import UnreadableSample, UserError
from dstrainer.data.video import decode, probe_cache
from dstrainer.data.video.clip_sampler import ClipSampler
from dstrainer.data.video.dataset import ClipSet, Part
from dstrainer.data.video.manifest import read_rows
from dstrainer.data.video.options import Clips
from videos import REAL_CLIPS, needs_real_clips, numbered, numbers_of, write_video


def clips(path, length=9, height=32, width=32, columns=("video",), **options):
    part = Part(path, read_rows(path, partners=columns[1:]), columns=columns)
    return ClipSet([part], ClipSampler((length, height, width), 16, 4, Clips(**options)), lambda cut: cut)


@pytest.mark.parametrize(("count", "fps"), [(49, 16), (101, Fraction(24000, 1001))])
@pytest.mark.parametrize("frames", ["stride", "rate", "even"])
def test_a_clip_of_exactly_the_asked_length_is_used_whole(tmp_path, count, fps, frames):
    path = write_video(tmp_path / "a.mp4", numbered(count), fps)
    assert numbers_of(clips(path, count, frames=frames, fps=round(fps))[0].pixels()) == list(range(count))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stride": 3}, [0, 3, 6, 9, 12]),
        ({"frames": "rate", "fps": 12}, [0, 2, 5, 7, 10]),
        ({"frames": "even"}, [0, 30, 60, 90, 120]),
    ],
)
def test_frames_by_stride_by_rate_and_evenly(tmp_path, options, expected):
    assert numbers_of(clips(write_video(tmp_path / "a.mp4", numbered(121), 30), 5, **options)[0].pixels()) == expected


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.webm", "libvpx-vp9"), ("a.ts", "libx264"), ("a.avi", "libx264")],
)
def test_any_frames_equal_those_of_a_full_decode(tmp_path, name, codec):
    media, draws = decode.Media(str(write_video(tmp_path / name, numbered(100), 25, codec=codec))), random.Random(0)
    info = decode.probe(media)
    assert (info.frames, info.fps) == (100, pytest.approx(25))
    for wanted in [[number] for number in range(100)] + [draws.sample(range(100), 5) for _ in range(10)]:
        assert (
            numbers_of(torch.from_numpy(decode.read_frames(media, info, wanted, (32, 32))).permute(3, 0, 1, 2))
            == wanted
        )


def test_only_what_is_needed_is_decoded(tmp_path, monkeypatch):
    media, taken, take = decode.Media(str(write_video(tmp_path / "a.mp4", numbered(120)))), [], decode._Player._take
    monkeypatch.setattr(decode._Player, "_take", lambda player: taken.append(1) or take(player))
    decode.read_frames(media, decode.probe(media), [50, 51, 110], (32, 32))
    assert len(taken) < 30


def test_a_clip_one_frame_short_gets_a_shorter_bucket_or_is_named(tmp_path):
    write_video(tmp_path / "short.mp4", numbered(16))
    write_video(tmp_path / "whole.mp4", numbered(17))
    data = clips(tmp_path, 17)
    assert [data[index].pixels().shape[1] for index in range(2)] == [13, 17] and data.buckets == [0, 1]
    assert clips(tmp_path, 17, length_buckets=False).left_out == [
        f"{tmp_path}/short.mp4 is too short: it gives 16 of the 17 frames."
    ]


def test_a_webm_whose_header_says_no_frames(tmp_path):
    path = write_video(tmp_path / "a.webm", numbered(9), codec="libvpx-vp9")
    with av.open(str(path)) as container:
        assert container.streams.video[0].frames == 0
    assert numbers_of(clips(path)[0].pixels()) == list(range(9))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_frame_rate_is_sampled_by_timestamp(tmp_path, name):
    stamps = [*range(0, 1000, 50), *range(1000, 3001, 250)]
    path = write_video(tmp_path / name, numbered(len(stamps)), stamps=stamps)
    assert numbers_of(clips(path, 5, frames="rate", fps=2)[0].pixels()) == [0, 10, 20, 22, 24]


def bright_corner(pixels):
    corners = {"top left": (2, 2), "top right": (2, -3), "bottom left": (-3, 2), "bottom right": (-3, -3)}
    return [name for name, (y, x) in corners.items() if pixels[0, 0, y, x] > 200]


@pytest.mark.parametrize(("degrees", "corner"), [(-90, "top right"), (90, "bottom left")])
def test_a_phone_video_stands_upright(tmp_path, degrees, corner):
    path = write_video(tmp_path / "a.mp4", numbered(5, 32, 64), rotation=degrees)
    pixels = clips(path, 5, 32, 64, aspect_buckets=True)[0].pixels()
    assert pixels.shape == (3, 5, 64, 32) and bright_corner(pixels) == [corner]


def test_a_photo_stands_upright(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(numbered(1, 32, 64)[0]).save(tmp_path / "a.JPG", exif=exif)
    pixels = clips(tmp_path, 5, 32, 64, aspect_buckets=True)[0].pixels()
    assert pixels.shape == (3, 1, 64, 32) and bright_corner(pixels) == ["top right"]


def test_pixels_that_are_not_square_are_stretched(tmp_path):
    pixels = clips(write_video(tmp_path / "a.mp4", numbered(5), pixel_aspect=2), 5, 32, 64, aspect_buckets=True)[
        0
    ].pixels()
    assert pixels.shape == (3, 5, 32, 64) and (pixels[0, 0] > 128).sum() == 8 * 16


@pytest.mark.parametrize("mode", ["RGBA", "P", "L", "LA", "I;16", "1"])
def test_any_kind_of_image_with_odd_sides(tmp_path, mode):
    grey = Image.fromarray(numbered(1, 37, 37)[0, :, :, 0])
    image = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257) if mode == "I;16" else grey.convert(mode)
    image.save(tmp_path / "a.png")
    pixels = clips(tmp_path)[0].pixels()
    assert pixels.shape == (3, 1, 32, 32) and bright_corner(pixels) == ["top left"]


def test_portrait_and_landscape_share_a_shape_or_get_their_own(tmp_path):
    for name, sides in {"a": (45, 81), "b": (81, 45), "c": (33, 33)}.items():
        write_video(tmp_path / f"{name}.mp4", numbered(5, *sides))
    for own, shapes in ((False, [(64, 64)] * 3), (True, [(48, 80), (80, 48), (64, 64)])):
        data = clips(tmp_path, 5, 64, 64, aspect_buckets=own)
        assert [data[index].pixels().shape[2:] for index in range(3)] == shapes


def test_an_mp4_that_is_cut_short_opens_and_then_fails_by_name(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (33, 32, 32, 3), np.uint8)
    path = write_video(tmp_path / "a.mp4", noise, movflags="faststart")
    os.truncate(path, path.stat().st_size * 2 // 3)
    data = clips(path, 33)
    with pytest.raises(UnreadableSample, match=r"a\.mp4 cannot be read"):
        data[0].pixels()


def test_paired_videos_share_frames_and_crop(tmp_path):
    write_video(tmp_path / "a.mp4", numbered(40, 32, 64), 30)
    write_video(tmp_path / "b.mp4", numbered(40, 64, 128), 10)
    write_video(tmp_path / "c.mp4", numbered(20))
    (tmp_path / "m.csv").write_text("video,depth\na.mp4,b.mp4\na.mp4,c.mp4\na.mp4,\n")
    data = clips(tmp_path / "m.csv", columns=("video", "depth"), random_start=True, random_crop=True)
    cuts = [data.cut(0, variant) for variant in range(6)]
    assert len({cut.box for cut in cuts}) > 2 and len({cut.positions[0] for cut in cuts}) > 2
    assert all((cut.pixels() / 1 - cut.pixels("depth")).abs().mean() < 1.5 for cut in cuts)
    assert "c.mp4 has 20 frames" in data.left_out[0] and "no file in the column depth" in data.left_out[1]


@needs_real_clips
@pytest.mark.parametrize("name", ["cockatoo.mp4", "realshort.mp4"])
def test_real_clips_and_their_sound(name):
    media = decode.Media(str(REAL_CLIPS / name))
    info = decode.probe(media)
    with av.open(media.name) as container:
        *_, last = frames = list(container.decode(video=0))
    picture = decode.read_frames(media, info, [len(frames) - 1], (info.height, info.width))[0]
    assert info.frames == len(frames) and np.abs(picture / 1 - last.to_ndarray(format="rgb24")).mean() < 1
    assert decode.read_sound(media, 0.2, 0.5, 16_000).shape == (8000,)


def test_a_second_start_opens_only_what_has_changed(tmp_path, monkeypatch):
    for name in "abc":
        write_video(tmp_path / f"{name}.mp4", numbered(9))
    clips(tmp_path)
    write_video(tmp_path / "b.mp4", numbered(5))
    opened = []
    monkeypatch.setattr(probe_cache, "probe", lambda media: opened.append(media.name) or decode.probe(media))
    assert clips(tmp_path).buckets == [1, 0, 1] and opened == [str(tmp_path / "b.mp4")]


CLEAN = 'video,prompt\nclips/a.mp4,"un café, deux"\nclips/b.mp4,"say ""hi"""\n'
ROWS = [
    {"file_path": "clips/a.mp4", "text": "un café, deux", "type": "video"},
    {"file_path": "clips/b.mp4", "text": 'say "hi"'},
]
MANIFESTS = {
    "clean.csv": CLEAN.encode(),
    "bom.csv": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons.csv": 'video;prompt\nclips/a.mp4;un café, deux\nclips/b.mp4;say "hi"\n'.encode(),
    "case.CSV": CLEAN.replace("video,prompt", " Video , PROMPT").encode(),
    "empty rows.csv": ("\n" + CLEAN.replace("\n", "\n,\n\n")).encode(),
    "title.csv": ("Video, spring batch\nMy clips of 2026,\n" + CLEAN).encode(),
    "cp1252.csv": CLEAN.encode("cp1252"),
    "utf-16.txt": 'video\tprompt\nclips/a.mp4\tun café, deux\nclips/b.mp4\tsay "hi"\n'.encode("utf-16"),
    "backslashes.csv": CLEAN.replace("/", "\\").encode(),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "lines.jsonl": "\n".join(map(json.dumps, ROWS)).encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", MANIFESTS)
def test_manifests_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(MANIFESTS[name])
    rows = [(row.files["video"], row.prompt) for row in read_rows(tmp_path / name)]
    assert rows == [(f"{tmp_path}/clips/a.mp4", "un café, deux"), (f"{tmp_path}/clips/b.mp4", 'say "hi"')]


def test_a_folder_has_its_captions_beside_its_clips(tmp_path):
    (tmp_path / "more").mkdir()
    for name in ("a.mp4", "._a.mp4", "more/b.png", "notes.md"):
        (tmp_path / name).touch()
    (tmp_path / "a.txt").write_bytes("a café\r\nat night\r\n".encode("utf-16"))
    assert [(row.name, row.prompt) for row in read_rows(tmp_path)] == [("a.mp4", "a café at night"), ("more/b.png", "")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("m.csv", "clip,prompt\na.mp4,x\n", "has no header"),
        ("m.csv", "video,prompt\na.mp4,a cat, sitting\n", "line 2: 3 cells under 2 columns"),
        ("m.csv", 'video,prompt\na.mp4,"open\nb.mp4,x\n', "line 2: unexpected end of data"),
        ("m.csv", "video,prompt\n,x\n", "line 2 names no file"),
        ("m.csv", "video,prompt\n", "holds no clips"),
        ("m.csv", "video,prompt\na.mp4,x\n", "No clip of .* can be used.*a.mp4 cannot be read: No such file"),
        ("m.jsonl", '{"video": "a.mp4", "prompt": ["x"]}', "line 1: prompt is .*must be text"),
        ("m.jsonl", '"a.mp4"', "line 1: a row must be an object"),
    ],
)
def test_a_bad_manifest_is_refused_by_its_line(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        clips(tmp_path / name)


def test_an_image_is_one_frame_at_any_rate_and_floats_are_refused(tmp_path):
    Image.fromarray(numbered(1)[0]).save(tmp_path / "a.png")
    Image.fromarray(np.ones((32, 32), np.float32)).save(tmp_path / "b.tiff")
    data = clips(tmp_path, 17, frames="rate")
    assert data[0].pixels().shape[1] == 1
    with pytest.raises(UnreadableSample, match="floats"):
        data[1].pixels()


def test_a_variable_rate_clip_and_its_pair_share_frame_numbers(tmp_path):
    write_video(tmp_path / "a.mp4", numbered(29), stamps=[*range(0, 1000, 50), *range(1000, 3001, 250)])
    write_video(tmp_path / "b.mp4", numbered(29))
    (tmp_path / "m.csv").write_text("video,depth\na.mp4,b.mp4\n")
    cut = clips(tmp_path / "m.csv", columns=("video", "depth"), stride=3)[0]
    assert numbers_of(cut.pixels()) == numbers_of(cut.pixels("depth")) == list(range(0, 25, 3))


def test_any_change_to_an_uncompressed_file_changes_its_digest(tmp_path):
    digests = set()
    for level in (0, 1):
        (content := bytearray(1 << 22))[100_000] = level
        (tmp_path / "a.bmp").write_bytes(content)
        digests.add(probe_cache.content_digest(str(tmp_path / "a.bmp")))
    assert len(digests) == 2


def test_linked_folders_are_followed_once(tmp_path):
    for name in ("set", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "elsewhere" / "a.MTS").touch()
    (tmp_path / "set" / "link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "loop").symlink_to(tmp_path / "set")
    assert [row.name for row in read_rows(tmp_path / "set")] == ["link/a.MTS"]


def test_a_stray_quote_swallows_no_rows(tmp_path):
    text = 'video\tprompt\na.mp4\t"open\nb.mp4\tx\nc.mp4\ta screen of 27"\n'
    (tmp_path / "m.tsv").write_text(text)
    assert [row.prompt for row in read_rows(tmp_path / "m.tsv")] == ['"open', "x", 'a screen of 27"']
    (tmp_path / "m.csv").write_text(text.replace("\t", ","))
    with pytest.raises(UserError, match="line 2: a quote is not closed"):
        read_rows(tmp_path / "m.csv")
