"""Runs without a shared disk, and the mirror."""

import re
import shutil
import threading
import time

import pytest
import torch
from moto.server import ThreadedMotoServer
from s3fs import S3FileSystem
from safetensors.torch import load_file

import launching
from cases import RunLog, assert_same_bits, train_here, train_on_ranks
from dstrainer import TrainingError, UserError
from dstrainer.checkpoint.storage import mirror
from dstrainer.cli import main
from toy_task import TOY

RUN = TOY | {"max_steps": 6, "optimizer.name": "adamw", "checkpoint.every": 1, "checkpoint.keep": 2, "ema.decay": 0.9}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    train_here(RUN | {"output_dir": (folder := tmp_path_factory.mktemp("unbroken"))})
    return RunLog(folder)


@pytest.fixture(scope="module")
def spread(tmp_path_factory):
    """Each run stops on three ranks with the disks a, b and b or c, and goes on with others."""
    folder = tmp_path_factory.mktemp("disks")

    def case(name, disks, **options):
        return RUN | {"output_dir": name, "disks": [folder / disk for disk in disks], "deepspeed": "zero3"} | options

    mirrored = {"checkpoint.mirror": folder / "mirror"}
    cases = {
        "first": case("run", "abb", stop_at_step=3),
        "forked": case("fork", "bab", resume="run/checkpoints/step-00000002"),
        "initialised": case("new", "abb", init_from="run", max_steps=1),
        "lost": case("run", "aaa"),
        "swapped": case("run", "bca", deepspeed="zero2_offload"),
        "mirrored": case("safe", "abc", stop_at_step=3, **mirrored),
        "survived": case("safe", "bbc", stop_at_step=4, **mirrored),
        "all new": case("safe", "dde", **mirrored),
    }
    return folder, dict(zip(cases, train_on_ranks(3, cases.values(), folder), strict=True))


def assert_ends_as(run, unbroken):
    assert run.column("loss") == pytest.approx(unbroken.column("loss")[run.steps_with("loss")[0] - 1 :], abs=1e-5)
    for name in ("final", "final-ema"):
        torch.testing.assert_close(run.weights(name), unbroken.weights(name), atol=1e-4, rtol=0)


def test_ranks_fetch_what_they_lack_from_the_other_disks(spread, unbroken):
    folder, outcomes = spread
    assert [outcomes[name] for name in ("forked", "initialised", "swapped")] == ["finished"] * 3
    assert_ends_as(RunLog(folder / "b" / "run"), unbroken)
    assert_ends_as(RunLog(folder / "b" / "fork"), unbroken)
    assert "on 3 separate disks" in RunLog(folder / "b" / "run").text


def test_each_disk_keeps_and_prunes_its_own_shards(spread):
    for rank, disk in enumerate("bca"):
        run = RunLog(spread[0] / disk / "run")
        assert run.checkpoints == [5, 6]
        assert [file.name for file in run.checkpoint(6).glob("master-*")] == [f"master-{rank:05d}.safetensors"]
    assert min(file.stat().st_nlink for file in spread[0].glob("b/run/checkpoints/*6/frozen-*")) > 1


def test_shards_that_are_nowhere_are_named(spread, capsys):
    assert re.search(r"step-00000003 lacks 6 file.*on no disk of this job: .*master-00001", spread[1]["lost"])
    assert main(["export", str(spread[0] / "a" / "run"), str(spread[0] / "out")]) == 2
    assert re.search("lacks .* files.*master-00000.*give the mirror", capsys.readouterr().err)


def test_the_mirror_makes_up_for_one_lost_disk_or_for_all(spread, unbroken):
    folder, outcomes = spread
    assert (outcomes["survived"], outcomes["all new"]) == ("stopped", "finished")
    assert RunLog(folder / "b" / "safe").steps_with("loss") == [4]
    assert RunLog(folder / "d" / "safe").steps_with("loss") == [5, 6]
    assert_ends_as(RunLog(folder / "d" / "safe"), unbroken)
    assert len(list((folder / "mirror").iterdir())) == 2


@pytest.fixture
def bucket(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", port := launching.free_port(), verbose=False)
    server.start()
    variables = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "EC2_METADATA_DISABLED": "true"}
    for name, value in (variables | {"ENDPOINT_URL": f"http://127.0.0.1:{port}"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setattr(mirror, "RETRY_AFTER", (0.01,))
    S3FileSystem(skip_instance_cache=True).mkdirs(f"runs-{port}", exist_ok=True)
    yield f"s3://runs-{port}/my run"
    server.stop()


def test_a_bucket_serves_resume_export_and_inspect(bucket, unbroken, tmp_path, capsys):
    options = RUN | {"checkpoint.mirror": bucket, "checkpoint.every": 2}
    train_here(options | {"output_dir": tmp_path / "lost", "stop_at_step": 3})
    train_here(RUN | {"output_dir": tmp_path / "named", "resume": f"{bucket}/step-00000003"})
    train_here(options | {"output_dir": tmp_path / "auto"})
    for name in ("named", "auto"):
        assert_ends_as(RunLog(tmp_path / name), unbroken)
        assert f"Resumed from {bucket}/step-00000003" in RunLog(tmp_path / name).text
    assert main(["export", bucket, str(tmp_path / "out")]) == main(["inspect", bucket, "--verify"]) == 0
    assert_same_bits(load_file(tmp_path / "out" / "model.safetensors"), RunLog(tmp_path / "auto").weights())
    assert main(["export", f"{bucket}s", str(tmp_path / "none")]) == 2
    assert f"{bucket}s holds no whole checkpoint" in capsys.readouterr().err


def test_a_failed_part_is_sent_again_and_not_the_whole_file(bucket, tmp_path, monkeypatch):
    from moto.s3.responses import S3Response

    parts, respond = [], S3Response._key_response_put

    def fail_once(self, query, key_name):
        if "partNumber" in query:
            parts.append(query["partNumber"][0])
            if parts == ["1", "2"]:
                return 503, {}, "<Error><Code>SlowDown</Code></Error>"
        return respond(self, query, key_name)

    monkeypatch.setattr(S3Response, "_key_response_put", fail_once)
    with (tmp_path / "shard").open("wb") as file:
        file.truncate(size := 110 << 20)
    copy = mirror.Mirror(bucket)
    copy._fs.max_concurrency = 1
    copy.put(tmp_path / "shard", 1, "shard")
    assert parts == ["1", "2", "2", "3"]
    assert copy.sizes(1) == {"shard": size}


def test_a_dead_mirror_stops_nothing_and_is_caught_up_later(bucket, tmp_path, monkeypatch):
    options = RUN | {"checkpoint.mirror": bucket, "checkpoint.every": 0, "output_dir": tmp_path}
    with monkeypatch.context() as dead:
        dead.setenv("AWS_MAX_ATTEMPTS", "1")
        dead.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{launching.free_port()}")
        assert train_here(options) == "finished"
    assert "Step 6 is not in the mirror" in RunLog(tmp_path).text
    train_here(options)
    assert mirror.Mirror(bucket).steps() == [6]


@pytest.fixture
def mirrored(tmp_path):
    options = RUN | {"checkpoint.mirror": tmp_path / "mirror", "output_dir": tmp_path / "run"}
    train_here(options | {"stop_at_step": 2, "checkpoint.every": 0})
    train_here(options | {"stop_at_step": 4, "checkpoint.every": 0})
    return options, RunLog(tmp_path / "run"), mirror.Mirror(tmp_path / "mirror")


def test_a_stuck_mirror_holds_up_no_step_and_shows_no_half_checkpoint(mirrored, monkeypatch):
    (options, run, place), release, put = mirrored, threading.Event(), mirror.Mirror.put
    monkeypatch.setattr(mirror.Mirror, "put", lambda *arguments: put(*arguments) or release.wait(60))
    try:
        assert train_here(options | {"max_steps": 9, "checkpoint.mirror_wait_minutes": 0.005}) == "finished"
        assert "Step 9 has not reached" in run.text and place.steps() == [4, 2]
        assert run.checkpoints == [5, 8, 9]
    finally:
        release.set()
    while 5 not in place.steps():
        time.sleep(0.05)


def test_a_failed_copy_is_tried_again(mirrored, monkeypatch):
    from fsspec.implementations.local import LocalFileSystem

    (options, _, place), put, tried = mirrored, LocalFileSystem.put_file, set()

    def flaky(files, source, target):
        if source not in tried:
            tried.add(source)
            raise ConnectionResetError
        put(files, source, target)

    monkeypatch.setattr(LocalFileSystem, "put_file", flaky)
    monkeypatch.setattr(mirror, "RETRY_AFTER", (0.01,))
    train_here(options | {"checkpoint.every": 0})
    assert tried and place.steps() == [6, 4]
    place.open(6).verify()


def test_a_damaged_copy_gives_way_to_the_mirrors_before_an_older_step(mirrored, unbroken):
    options, run, _ = mirrored
    file = run.checkpoint(4) / "master-00000.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    train_here(options)
    assert re.search("Falling back to .*mirror/step-00000004", run.text)
    assert_ends_as(run, unbroken)


def test_going_back_withdraws_the_mirrors_later_steps(mirrored):
    options, run, place = mirrored
    train_here(options | {"resume": run.checkpoint(2), "stop_at_step": 3})
    assert place.steps() == [3, 2]


def test_another_runs_mirror_is_left_alone(mirrored, tmp_path, monkeypatch):
    options, run, place = mirrored
    shutil.rmtree(run.folder)
    with pytest.raises(UserError, match="--resume never overwrites nothing, and step 4"):
        train_here(options | {"resume": "never"})
    monkeypatch.setattr("dstrainer.checkpoint.store._list_mirror", lambda _: ([], "down"))
    train_here(options)
    assert "holds another run's checkpoints" in run.text and place.steps(whole=False) == [4, 2]


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("checkpoints", "the run's own folder of checkpoints"),
        ("s4://b", "s4://b cannot be opened"),
        ("s3://", "s3:// names no bucket"),
    ],
)
def test_refusals(tmp_path, monkeypatch, place, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        train_here(RUN | {"output_dir": tmp_path, "checkpoint.mirror": place})


def test_a_run_with_checkpoints_refuses_another_runs_mirror(mirrored, tmp_path):
    options, _, place = mirrored
    train_here(RUN | {"output_dir": tmp_path / "other", "stop_at_step": 1})
    for resume in ("auto", tmp_path / "other"):
        with pytest.raises(UserError, match="holds another run than"):
            train_here(options | {"output_dir": tmp_path / "other", "resume": resume})
    assert place.steps() == [4, 2]


def test_a_mirror_that_is_away_rolls_nothing_back(mirrored, tmp_path, monkeypatch):
    options, run, _ = mirrored
    (run.checkpoint(4) / "master-00000.safetensors").unlink()
    (tmp_path / "mirror").rename(tmp_path / "away")
    with pytest.raises(TrainingError, match="is empty, or is not mounted"):
        train_here(options)
    shutil.copy(tmp_path / "away" / "step-00000004" / "master-00000.safetensors", run.checkpoint(4))
    monkeypatch.setattr("dstrainer.checkpoint.store._list_mirror", lambda _: ([], "down"))
    with pytest.raises(TrainingError, match="cannot go back to step 2"):
        train_here(options | {"resume": run.checkpoint(2)})
    assert run.checkpoints == [2, 4]


def test_a_fault_is_not_taken_for_a_missing_index(mirrored, monkeypatch):
    place = mirrored[2]
    monkeypatch.setattr(mirror, "RETRY_AFTER", ())
    monkeypatch.setattr(
        place._fs, "info", lambda path, info=place._fs.info: 1 / 0 if "index" in str(path) else info(path)
    )
    with pytest.raises(OSError, match="division by zero"):
        place.steps()


def test_catching_up_prunes_nothing_from_the_mirror(mirrored):
    options, _, place = mirrored
    place.remove(4)
    train_here(options | {"checkpoint.keep": 1, "stop_at_step": 4})
    assert place.steps() == [4, 2]
