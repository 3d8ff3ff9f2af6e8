"""The command as users start it."""

import os
import pty
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest
import yaml

import launching
from cases import RunLog, train_here, words
from dstrainer.cli import command_parser, main
from dstrainer.cli.train import parse_job
from probes import probe
from toy_task import TOY

RUN = TOY | {"max_steps": 3, "optimizer.name": "adamw", "deepspeed": "zero3_offload"}


def launcher(name):
    port = launching.free_port()
    return {
        "deepspeed": ["deepspeed", "--num_gpus", 2, "--master_port", port, "--module", "dstrainer"],
        "torchrun": [
            "torchrun",
            "--nproc_per_node",
            2,
            "--master_addr",
            "127.0.0.1",
            "--master_port",
            port,
            "-m",
            "dstrainer",
        ],
        "python": [sys.executable, "-m", "dstrainer"],
    }[name]


@pytest.mark.parametrize("name", ["python", "deepspeed", "torchrun"])
def test_every_launcher_gives_the_same_run_and_compiles_nothing(tmp_path, name):
    train_here(RUN | {"output_dir": tmp_path / "expected"})
    folder = tmp_path / "a run's $(folder)"
    command = [*launcher(name), "train", *words(RUN | {"output_dir": folder, "deepspeed": None})]
    result = launching.run(
        [*command, "--deepspeed_config", "zero3_offload"], TORCH_EXTENSIONS_DIR=str(tmp_path / "jit")
    )
    assert result.returncode == 0, result.stdout
    assert (
        result.stdout.count("step 3/3  loss")
        == result.stdout.count(f"ZeRO-3 on {1 if name == 'python' else 2} cpu")
        == 1
    )
    assert RunLog(folder).column("loss") == pytest.approx(RunLog(tmp_path / "expected").column("loss"), abs=1e-5)
    assert not (tmp_path / "jit").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_stepz": 3}, "--max_stepz"), ({"deepspeed": "zero3_ofload"}, "Did you mean zero3_offload")],
)
def test_a_mistake_is_printed_once_under_the_launcher(tmp_path, options, message):
    result = launching.run([*launcher("deepspeed"), "train", *words(RUN | {"output_dir": tmp_path} | options)])
    errors = [line for line in result.stdout.splitlines() if line.startswith("error:")]
    assert result.returncode == 2 and "Traceback" not in result.stdout, result.stdout
    assert len(errors) == 1 and message in errors[0]


@pytest.mark.parametrize(
    "bug", [probe("At", step=1, action="raise"), probe("FailsAloneInValidation")], ids=["step", "ema"]
)
def test_a_bug_on_one_rank_ends_all_with_its_traceback(tmp_path, bug):
    options = RUN | {"output_dir": tmp_path, "callbacks": [bug], "ema.decay": 0.9, "validation.weights": "ema"}
    first, second = launching.finish_ranks(launching.start_ranks(2, ["-m", "dstrainer", "train", *words(options)]), 120)
    assert (first.returncode, second.returncode) == (1, 1)
    assert "error on rank 1" in second.stdout and "ZeroDivisionError: a bug in a callback" in second.stdout
    assert "Traceback" not in first.stdout and "frame #" not in first.stdout + second.stdout


def wait_for_steps(run, count, processes):
    deadline = time.monotonic() + 300
    while (
        not (run.folder / "metrics.jsonl").exists()
        or len((run.folder / "metrics.jsonl").read_text().splitlines()) < count
    ):
        assert time.monotonic() < deadline and all(process.poll() is None for process in processes)
        time.sleep(0.05)


def test_term_to_a_rank_and_its_loader_workers_saves_and_leaves(tmp_path):
    options = RUN | {"output_dir": tmp_path, "max_steps": 100_000, "loader_workers": 1, "global_batch_size": 40}
    ranks, run = launching.start_ranks(2, ["-m", "dstrainer", "train", *words(options)]), RunLog(tmp_path)
    try:
        wait_for_steps(run, 2, ranks)
        os.killpg(ranks[1].pid, signal.SIGTERM)
    finally:
        results = launching.finish_ranks(ranks, 120)
    assert [result.returncode for result in results] == [75, 75], [result.stdout for result in results]
    assert "SIGTERM to rank 1" in results[0].stdout
    assert run.checkpoints[-1] == run.steps_with("loss")[-1]


def test_a_term_that_comes_after_the_save_leaves_the_status_alone(tmp_path):
    options = RUN | {"output_dir": tmp_path, "callbacks": [probe("At", step=1, action="SIGTERM")]}
    late = "import os, signal, sys; from dstrainer.cli import program; status = program();"
    late += "os.kill(os.getpid(), signal.SIGTERM); sys.exit(status)"
    [result] = launching.finish_ranks(launching.start_ranks(1, ["-c", late, "train", *words(options)]), 120)
    assert result.returncode == 75 and RunLog(tmp_path).checkpoints == [1], result.stdout


def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    command = ["dstrainer", "train", *words(RUN | {"output_dir": tmp_path})]
    subprocess.run(command, stdout=theirs, stderr=theirs, env=launching.environment(), timeout=300, check=True)
    shown = os.read(ours, 1 << 16).decode(errors="replace")
    for descriptor in (ours, theirs):
        os.close(descriptor)
    assert "| 3/3 [" in shown and "step 3/3  loss" not in shown
    assert "step 3/3  loss" in RunLog(tmp_path).text


@pytest.mark.parametrize(
    "command",
    [
        "--help",
        "train --help",
        "train --task.help CausalLM",
        "export --help",
        "inspect -h",
        "plan -h",
        "train --output_dir runs/Motion --help",
        "sample -h",
    ],
)
def test_help_imports_nothing_heavy(command):
    result = launching.run([sys.executable, "-X", "importtime", "-m", "dstrainer", *command.split()])
    imported = {
        line.rpartition("|")[2].strip() for line in result.stdout.splitlines() if line.startswith("import time")
    }
    assert result.returncode == 0 and "usage:" in result.stdout
    assert "jsonargparse" in imported and not imported & {"torch", "deepspeed", "transformers"}


BASE = ["train", "--task.model=m", "--task.data=d"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "A command is needed"),
        (["trian"], "'trian' is not a command"),
        (["train"], "--task.model and --task.data must be given"),
        (["train", "--task", "no_such.Task"], "no_such"),
        ([*BASE, "--max_step", "3"], "--max_step is not an option. Did you mean --max_steps?"),
        ([*BASE, "--task.seqlen", "3"], "--task.seqlen is not an option"),
        ([*BASE, "--max_steps", "many"], "--max_steps is many; it must be of type int"),
        ([*BASE, "--optimizer.name", "sgd"], "adamw8bit"),
        ([*BASE, "--max_steps", "0", "--ema.decay", "1"], "--max_steps is 0; it must be at least 1.\n--ema.decay is 1"),
        ([*BASE, "--optimizer.betas", "0.9,0.95"], "Write it as '[a, b]'"),
        ([*BASE, "--task.seq_len", "1"], "--task.seq_len is 1"),
        ([*BASE, "--config", "absent.yaml"], "absent.yaml"),
    ],
)
def test_mistakes_get_one_short_message(capsys, arguments, message):
    assert main(arguments) == 2
    error = capsys.readouterr().err
    assert error.startswith("error: ") and message in error, error
    # Only the list of commands is longer.
    assert len(error.partition("\nusage:")[0].splitlines()) <= (9 if "no_such" in message else 2), error


def printed_config(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["train", *arguments, "--print_config"])
    assert stop.value.code == 0
    return yaml.safe_load(capsys.readouterr().out)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_and_options_after_it(capsys, tmp_path, encoding):
    text = "task:\r\n  model: modèle\r\n  data: d\r\nmax_steps: 4\r\noptimizer:\r\n  lr: 1e-3\r\n"
    (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
    config = printed_config(capsys, "--config", str(tmp_path / "run.yaml"), "--max_steps", "9", "--task.pack", "false")
    assert (config["max_steps"], config["optimizer"]["lr"]) == (9, 0.001)
    assert (config["task"]["init_args"]["model"], config["task"]["init_args"]["pack"]) == ("modèle", False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_stepz: 3\n", "max_stepz"),
        ("max_steps: 3\nmax_steps: 4\n", "line 2: the key max_steps stands twice"),
        ("a: [1\nb: 2\n", "line 2"),
        ("- 1\n", "must hold options by name"),
        ("[" * 5000, "nested"),
        ("#" * 2_000_000, "too many"),
    ],
    ids=["unknown", "twice", "syntax", "list", "deep", "long"],
)
def test_a_bad_config_file_is_named(capsys, tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    assert main([*BASE, "--config", str(tmp_path / "bad.yaml")]) == 2
    error = capsys.readouterr().err
    assert message in error and "bad.yaml" in error, error


@pytest.mark.parametrize(
    "recipe", sorted((Path(__file__).parents[2] / "launch" / "recipes").glob("*.yaml")), ids=lambda path: path.stem
)
def test_recipes_parse(recipe):
    _, config, _ = parse_job(command_parser("train"), ["--config", str(recipe), "--task.data=d"])
    assert config.max_steps == yaml.safe_load(recipe.read_text())["max_steps"]


def test_an_empty_value_is_not_taken_for_a_choice(capsys, tmp_path):
    (tmp_path / "run.yaml").write_text("optimizer:\n  name:\n")
    assert main([*BASE, "--config", str(tmp_path / "run.yaml")]) == 2
    assert "--optimizer.name is empty" in capsys.readouterr().err
