"""What an earlier run chose to keep is not removed because an option has changed."""

import pytest

from cases import RunLog, train_here
from toy_task import TOY

RUN = TOY | {"max_steps": 12, "checkpoint.every": 1, "checkpoint.keep": 1}
BEST = {"checkpoint.keep_best": True, "validation.every": 1}


@pytest.mark.parametrize(
    ("first", "later", "kept"),
    [
        ({"checkpoint.keep_every": 2}, {}, [2, 4, 12]),
        ({"checkpoint.keep_every": 2}, {"checkpoint.keep_every": 3}, [2, 4, 6, 9, 12]),
        ({"checkpoint.keep": 0}, {}, [1, 2, 3, 4, 5, 12]),
        ({"checkpoint.keep": 2}, {}, [4, 5, 12]),
        ({"checkpoint.keep": 2}, {"checkpoint.keep": 3}, [10, 11, 12]),
    ],
)
def test_on_the_disk_and_in_the_mirror_through_two_resumes(tmp_path, first, later, kept):
    options = RUN | {"output_dir": tmp_path / "run", "checkpoint.mirror": tmp_path / "mirror"}
    train_here(options | first | {"stop_at_step": 5})
    mirrored = {int(path.name[5:]) for path in (tmp_path / "mirror").iterdir()}
    train_here(options | later | {"stop_at_step": 8})
    train_here(options | later)
    run = RunLog(tmp_path / "run")
    # The disk also keeps a checkpoint until the mirror has it.
    assert set(kept) <= set(run.checkpoints) and {step for step in run.checkpoints if step < 8} <= set(kept)
    assert {int(path.name[5:]) for path in (tmp_path / "mirror").iterdir()} >= mirrored & set(kept)
    assert ("were kept under the earlier options" in run.text) == (kept[0] < 10)


@pytest.mark.parametrize("change", [{"validation.max_samples": 3}, {"seed": 1}, {"task.dropout": 0.1}])
def test_the_best_stays_when_the_yardstick_changes(tmp_path, change):
    options, run = RUN | BEST | {"output_dir": tmp_path}, RunLog(tmp_path)
    train_here(options | {"stop_at_step": 3})
    for stop in (8, None):
        train_here(options | change | {"optimizer.lr": 3.0, "stop_at_step": stop})
    losses = run.column("val_loss")
    before, after = 1 + losses.index(min(losses[:3])), 1 + losses.index(min(losses[3:]))
    assert run.checkpoints == sorted({before, after, 12})
    assert run.text.count("stays, as the best before") == 1


def test_the_best_stays_when_keep_best_is_left_out(tmp_path):
    train_here(RUN | BEST | {"output_dir": tmp_path, "stop_at_step": 3})
    losses = RunLog(tmp_path).column("val_loss")
    train_here(RUN | {"output_dir": tmp_path})
    assert RunLog(tmp_path).checkpoints == [1 + losses.index(min(losses)), 12]
