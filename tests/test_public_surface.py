"""Programs and scripts rely on these names. Add to the lists; never take from them."""

import dataclasses
import importlib
import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import dstrainer
import dstrainer.callbacks
import dstrainer.config
import dstrainer.integrations
import dstrainer.optim
import dstrainer.optim.quantize
import dstrainer.tasks
from dstrainer.cli import command_parser
from dstrainer.cli.parsing import parse_options

ROOT = Path(__file__).parents[1]
FROZEN = ROOT / "tests" / "fixtures" / "public_surface.txt"
SIGNATURES = ROOT / "tests" / "fixtures" / "public_signatures.txt"
COMMANDS = ("train", "plan", "preview", "export", "inspect", "doctor", "cache", "sample", "demo-data")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def options_of(command):
    return {name for action in command_parser(command)._actions for name in action.option_strings}


def task_options(task):
    parser = command_parser("train")
    parsed = parse_options(parser, [f"--task={task}", "--task.model=m", "--task.data=d"])
    return {f"--task.{key}" for key in parsed.task.init_args.keys()}  # noqa: SIM118 (not a dict)


def surface():
    modules = (dstrainer, dstrainer.callbacks, dstrainer.integrations, dstrainer.optim, dstrainer.tasks)
    names = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    names |= {f"dstrainer.tasks.{name}" for name in dstrainer.tasks.VIDEO_TASKS}
    for owner in (dstrainer.Trainer, dstrainer.Task, dstrainer.Callback):
        names |= {f"{owner.__name__}.{name}" for name in vars(owner) if not name.startswith("_")}
    for command in COMMANDS:
        inherited = options_of("train") if command in ("plan", "preview", "cache") else set()
        names |= {f"{command} {option}" for option in options_of(command) - inherited}
    names |= {f"{task} {option}" for task in dstrainer.tasks.VIDEO_TASKS for option in task_options(task)}
    return names | {f"train {option}" for option in task_options("CausalLM")}


def test_public_names_and_options_are_the_listed_ones():
    assert sorted(surface()) == FROZEN.read_text().splitlines()


def public_objects():
    """Each public class and function, by the path that the manual gives it."""
    for module in (dstrainer, dstrainer.callbacks, dstrainer.integrations, dstrainer.optim, dstrainer.tasks):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)
    for name in (*dstrainer.tasks.VIDEO_TASKS, *dstrainer.tasks.VIDEO_OPTIONS):
        yield f"dstrainer.tasks.{name}", getattr(dstrainer.tasks, name)
    for name, value in vars(dstrainer.config).items():
        if dataclasses.is_dataclass(value) and not name.startswith("_"):
            yield f"dstrainer.config.{name}", value
    for name in ("layout", "quantize", "dequantize"):
        yield f"dstrainer.optim.quantize.{name}", getattr(dstrainer.optim.quantize, name)


def stated(default):
    """A nested group of options has lines of its own."""
    if dataclasses.is_dataclass(default):
        values = dataclasses.asdict(default)
        usual = {each.name: each.default for each in dataclasses.fields(default)}
        changed = [f"{name}={value!r}" for name, value in values.items() if value and value != usual[name]]
        return f"{type(default).__name__}({', '.join(changed)})"
    return default.__name__ if callable(default) else repr(default)


def parameter_lines(path, function):
    """One line for each parameter, so that a new one adds a line and changes none."""
    factories = {}
    if dataclasses.is_dataclass(function):
        fields = dataclasses.fields(function)
        factories = {each.name: each.default_factory for each in fields if callable(each.default_factory)}
    yield f"{path}()"
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else position
        default = factories[name]() if name in factories else parameter.default
        value = "required" if default is parameter.empty else stated(default)
        yield f"{path}({name}): {place}, {value}"


def signatures():
    lines = {f"dstrainer.optim.quantize.BLOCK = {dstrainer.optim.quantize.BLOCK}"}
    lines |= {f"dstrainer.config.{name} = {getattr(dstrainer.config, name)}" for name in ("Precision", "ScheduleName")}
    for path, value in public_objects():
        if inspect.isclass(value) and issubclass(value, Exception):
            lines.add(f"{path} is a {value.__base__.__name__}")
            continue
        if value is dstrainer.Samples:
            lines.add(f"{path} is a protocol")
            continue
        lines.update(parameter_lines(path, value))
        # A built-in task's own methods are those of Task, and its helpers.
        if inspect.isclass(value) and not path.startswith("dstrainer.tasks."):
            for name, method in vars(value).items():
                if inspect.isfunction(method) and not name.startswith("_"):
                    lines.update(parameter_lines(f"{path}.{name}", method))
    for command in set(COMMANDS) - {"train", "cache"}:
        inherited = options_of("train") if command in ("plan", "preview") else set()
        for action in command_parser(command)._actions:
            name = (action.option_strings or [action.dest])[-1]
            if name not in inherited and not name.endswith(("help", "-h")):
                lines.add(f"{command} {name} = {action.default!r}")
    return lines


def test_signatures_and_defaults_are_the_listed_ones():
    assert sorted(signatures()) == SIGNATURES.read_text().splitlines()


@pytest.mark.parametrize(
    "path",
    [
        "dstrainer.task.BuildContext",
        "dstrainer.task.Loss",
        "dstrainer.task.Samples",
        "dstrainer.task.Step",
        "dstrainer.task.Task",
        "dstrainer.trainer.Trainer",
        "dstrainer.callbacks.base.Callback",
        "dstrainer.callbacks.profiler.Profiler",
        "dstrainer.errors.UserError",
        "dstrainer.optim.host_adamw.HostAdamW8bit",
        "dstrainer.tasks.causal_lm.CausalLM",
        "dstrainer.tasks.causal_lm.Lora",
        "dstrainer.tasks.video_flow.VideoFlow",
        "dstrainer.tasks.video.task.Sampling",
        "dstrainer.tasks.unified.task.UnifiedVideoFlow",
        "dstrainer.tasks.unified.task.TaskWeights",
        "dstrainer.tasks.upsampler.task.LatentUpsampler",
        "dstrainer.tasks.upsampler.task.Noise",
        "dstrainer.tasks.distill.task.Distill",
        "dstrainer.tasks.distill.options.Causal",
        "dstrainer.tasks.distill.options.LipSync",
        "dstrainer.tasks.motion.task.Motion",
        "dstrainer.tasks.motion.options.Augmentation",
        "dstrainer.tasks.motion.options.FrameDistance",
        "dstrainer.tasks.motion.options.TransformerSize",
        "dstrainer.data.text.options.TextSource",
        "dstrainer.data.video.options.Clips",
        "dstrainer.data.video.options.DataSet",
    ],
)
def test_a_path_that_programs_pickles_and_configs_hold_gives_the_public_class(path):
    module, _, name = path.rpartition(".")
    (public,) = {value for public_path, value in public_objects() if public_path.endswith(f".{name}")}
    assert getattr(importlib.import_module(module), name) is public


def test_copied_launch_scripts_can_run_the_hostfile_module(tmp_path):
    hostfile = tmp_path / "hostfile"
    hostfile.write_text("first slots=2 # a comment\nsecond slots=1\n")
    command = [sys.executable, "-m", "dstrainer.hostfile", hostfile]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert (result.stdout, result.stderr) == ("first slots=2\nsecond slots=1\n", "")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_commands_parse_and_its_links_lead_somewhere(page, monkeypatch):
    text = page.read_text()
    monkeypatch.chdir(ROOT)
    for command, rest in re.findall(
        rf"^(?:.* --module )?dstrainer ({'|'.join(COMMANDS)}) (.*)", text.replace("\\\n", ""), re.MULTILINE
    ):
        words = [word for word in shlex.split(rest, comments=True) if word != "..."]
        # These files and classes are the reader's own.
        line = re.sub(
            r"--config (?!launch/)\S+|--task sine.Sine --task.width",
            lambda found: "--seed" * ("sine" in found[0]),
            shlex.join(words),
        )
        needed = ["--task.model=m", "--task.data=d"] if command in ("train", "plan", "preview", "cache") else []
        parse_options(command_parser(command), [*shlex.split(line), *needed])
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", text):
        headings = re.findall(r"^#+ (.*)", (page.parent / target if target else page).read_text(), re.MULTILINE)
        assert heading in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
            target,
            heading,
        )
    for target in re.findall(r"\]\((?!http)([^)#]+)", re.sub(r"(?s)```.*?```", "", text)):
        assert (page.parent / target).exists(), target
