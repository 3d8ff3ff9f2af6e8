"""A repeated --task.data or --task.val_data collects its values, or is refused. None is dropped."""

import pytest

from dstrainer.cli import command_parser
from dstrainer.cli.parsing import parse_options
from dstrainer.errors import UserError


def parsed(*words, key="data"):
    options = parse_options(command_parser("train"), [*words, "--task.model=m"])
    value = options.task.init_args[key]
    if not isinstance(value, list):
        return value
    return [(entry["path"], entry["weight"]) for entry in value]


@pytest.mark.parametrize("task", ["CausalLM", "VideoFlow"])
def test_repeats_are_collected_in_order(task):
    words = ["--task.data", "2024", "--max_steps=3", "--task.data=[ab]*.csv", "--task.data", "[{path: c, weight: 2}]"]
    assert parsed("--task", task, *words) == [("2024", None), ("[ab]*.csv", None), ("c", 2)]


def test_the_command_line_replaces_a_config_files_data(tmp_path):
    (tmp_path / "a.yaml").write_text("task:\n  init_args:\n    data: old\n    val_data: old\n")
    config = ["--config", str(tmp_path / "a.yaml")]
    assert parsed(*config, "--task.data=a", "--task.data=a") == "a"
    assert parsed(*config, "--task.val_data=a", "--task.val_data=b", key="val_data") == [("a", None), ("b", None)]
    assert parsed(*config, "--task.val_data=a", "--task.val_data=null", key="val_data") is None


def test_a_task_that_takes_one_value_refuses_a_repeat():
    with pytest.raises(UserError, match=r"--task\.data is given several times, but this task takes one value"):
        parsed("--task=Motion", "--task.data=a.tar", "--task.data=b.tar")
