"""Tokens and samples in the log."""

import pytest

from cases import RunLog, train_all, train_here
from dstrainer.checkpoint.run_state import RunState
from dstrainer.data.order import shuffled_index
from tiny_models import token_rows

# Seven rows in micro-batches of two leave padding in the rows, and on two ranks a short micro-batch.
RUN = {"max_steps": 4, "global_batch_size": 7, "micro_batch_size": 2, "precision": "fp32"}


def tokens_of_step(step):
    rows = token_rows(20)
    return sum(len(rows[shuffled_index(place, len(rows), 0)]) for place in range(7 * (step - 1), 7 * step))


def test_tokens_are_counted_without_padding_over_all_ranks_and_across_a_resume(language_job, tmp_path):
    options = language_job | RUN | {"output_dir": tmp_path / "run"}
    train_all(2, [options | {"stop_at_step": 2}], tmp_path)
    train_here(options)
    run = RunLog(tmp_path / "run")
    tokens = [tokens_of_step(step) for step in (1, 2, 3, 4)]
    assert run.column("tokens_seen") == [sum(tokens[:step]) for step in (1, 2, 3, 4)]
    seconds = run.column("step_seconds")
    assert run.column("tokens_per_second") == pytest.approx([n / s for n, s in zip(tokens, seconds, strict=True)])
    assert run.column("samples_per_second") == pytest.approx([7 / each for each in seconds])
    assert f"tokens/s  {sum(tokens)} tokens seen" in run.text


def test_a_checkpoint_without_a_count_gives_no_wrong_total(language_job, tmp_path, monkeypatch):
    options = language_job | RUN | {"output_dir": tmp_path}
    with monkeypatch.context() as as_first_released:
        to_json = RunState.to_json
        as_first_released.setattr(
            RunState, "to_json", lambda state: {k: v for k, v in to_json(state).items() if k != "tokens_seen"}
        )
        train_here(options | {"stop_at_step": 2})
    train_here(options | {"stop_at_step": 3})
    train_here(options)
    run = RunLog(tmp_path)
    assert run.steps_with("tokens_seen") == [1, 2]
    assert run.steps_with("tokens_per_second") == [1, 2, 3, 4]
