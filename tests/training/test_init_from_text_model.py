"""A run of version 1 trained Qwen3.5's text model alone. Its weights still start a run of the whole model."""

import pytest
from safetensors.torch import load_file

from architectures import ARCHITECTURES
from cases import RunLog, assert_same_bits, train_here
from text_loading import write_jsonl


@pytest.mark.parametrize("stored", ["checkpoints", "final"])
def test_the_text_weights_are_taken_and_the_tower_is_kept(tmp_path, stored):
    ARCHITECTURES["qwen3_5"]().save_pretrained(tmp_path / "whole")
    ARCHITECTURES["qwen3_5_text"](seed=1).save_pretrained(tmp_path / "text")
    options = {"task.data": write_jsonl(tmp_path, {"input_ids": [3, 4, 5]}), "precision": "fp32", "max_steps": 1}
    options |= {"global_batch_size": 1, "optimizer.name": "adamw", "optimizer.lr": 0.0}
    train_here(options | {"task.model": tmp_path / "text", "output_dir": tmp_path / "first"})
    options |= {"task.model": tmp_path / "whole", "init_from": tmp_path / "first" / stored}
    train_here(options | {"output_dir": tmp_path / "second"})

    second = RunLog(tmp_path / "second")
    assert second.column("loss") == pytest.approx(RunLog(tmp_path / "first").column("loss"), abs=1e-6)
    assert "The frozen towers take nothing" in second.text
    tower = {name: value for name, value in load_file(tmp_path / "whole/model.safetensors").items() if "visual" in name}
    assert tower
    assert_same_bits({name: second.weights()[name] for name in tower}, tower)
