"""Parse a command's options, and turn a mistake in them into one short message."""

import difflib
import json
import re
from collections.abc import Mapping
from pathlib import Path

import yaml
from jsonargparse import ArgumentError, ArgumentParser, Namespace

from dstrainer import tasks
from dstrainer.cli.repeated_data import collect_repeats
from dstrainer.errors import UserError
from dstrainer.utils.text_encoding import read_config_text

_TASK_NAME = re.compile(r"""(?:task|task\.help|class_path)["']?[=: ]+["']?(\w+)(?![\w.])""")
_MAX_DEPTH = 16
_MAX_VALUES = 10_000
_MAX_LINES_OF_REASONS = 8


def parse_options(parser: ArgumentParser, words: list[str], aliases: Mapping[str, str] | None = None) -> Namespace:
    """Parse `words`, or raise a UserError. `aliases` maps other spellings of options to their names."""
    aliases = aliases or {}
    known: list[str] = []
    for action in parser._actions:
        known += action.option_strings

    prepared: list[str] = []
    files: list[str] = []
    remaining = iter(words)
    for word in remaining:
        name, sign, value = word.partition("=")
        name = aliases.get(name, name)
        if name == "--config" and name in known:
            file = value if sign else next(remaining, "")
            files.append(file)
            prepared.append(f"--config={_read_yaml(file)}")
            continue
        if name.startswith("--") and not any(_is_or_extends(name, option, known) for option in known):
            nearest = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"See {parser.prog} --help."
            raise UserError(f"{name} is not an option. {hint}")
        prepared.append(name + sign + value)

    prepared, repeated = collect_repeats(prepared)
    _import_named_tasks(prepared)
    try:
        return parser.parse_args(prepared)
    except ArgumentError as error:
        where = f"in the options or in {', '.join(files)}: " if files else ""
        reason = _condensed(str(error))
        option = reason.partition(" ")[0]
        if option in repeated and reason.endswith("of type str."):
            reason = f"{option} is given several times, but this task takes one value. Give it once."
        raise UserError(f"{where}{reason}\nSee {parser.prog} --help.") from None


def _import_named_tasks(words: list[str]) -> None:
    """Import the video tasks that `words` name. The parser knows a class by its short name only after that."""
    for name in set(_TASK_NAME.findall(" ".join(words))) & tasks.VIDEO_TASKS.keys():
        getattr(tasks, name)


def _is_or_extends(name: str, option: str, known: list[str]) -> bool:
    """Whether `name` is that option, or may be one beneath it.

    A class, a list or a mapping has options beneath it that the parser learns of only as it goes.
    """
    is_group = any(other.startswith(f"{option}.") and not other.endswith(".help") for other in known)
    return name == option or (name.startswith(f"{option}.") and not is_group)


def _condensed(message: str) -> str:
    """Shorten jsonargparse's nested reasons, in the command line's terms where they are of a known kind."""
    keys = re.findall(r'Parser key "([\w.]+)"', message)
    option = ".".join(keys).replace("init_args.", "")
    explanation = _explain_mistake(option, message) if option else None
    return explanation or "\n".join(line[:300] for line in message.splitlines()[:_MAX_LINES_OF_REASONS])


def _explain_mistake(option: str, message: str) -> str | None:
    """One sentence for a missing option, an unknown one or a value of the wrong type; None for anything else."""
    if missing := re.search(r"arguments are required: (.*)", message):
        return " and ".join(f"--{option}.{name}" for name in missing[1].split(", ")) + " must be given."
    if unknown := re.search(r"Option '(.*)' is not accepted", message):
        return f"--{option}.{unknown[1]} is not an option. --{option}.help CLASS lists them."
    expected = re.search(r"(?:Subtypes: \[|Expected an? )(.*?)(?:, <class 'NoneType'>|\. Got value)", message)
    given = re.search(r"(?:Given|Got) value: (.*)", message)
    if not expected or not given:
        return None
    kind = re.sub(r"<class '(\w+)'>|typing\.Literal", r"\1", expected[1])
    requirement = f"one of {kind}" if kind.startswith("[") else f"of type {kind}"
    hint = " Write it as '[a, b]'." if kind.startswith(("tuple", "list")) else ""
    return f"--{option} is {given[1][:100]}; it must be {requirement}.{hint}"


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, and reads 1e-3 as a number. YAML lets the last key win, and takes 1e-3 for text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value} stands twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]*\d[\d.]*[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def _read_yaml(name: str) -> str:
    """The file's options as JSON text, which jsonargparse takes in place of a path."""
    text = read_config_text(Path(name).expanduser(), f"--config {name}")
    too_large = UserError(
        f"--config {name} is nested more than {_MAX_DEPTH} deep or has more than {_MAX_VALUES} values."
    )
    try:
        options = yaml.load(text, _Loader)
    except RecursionError:
        raise too_large from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"--config {name}, line {line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"--config {name} is not YAML: {error}") from None
    if not isinstance(options, dict):
        raise UserError(f"--config {name} must hold options by name, as --print_config writes them.")
    if _is_too_large(options):
        raise too_large
    return json.dumps(options, ensure_ascii=False, default=str)


def _is_too_large(options: dict) -> bool:
    """Whether the tree is too deep or too wide. Measured level by level: with aliases a short file is a huge tree."""
    level: list[object] = [options]
    for _ in range(_MAX_DEPTH):
        next_level: list[object] = []
        for value in level:
            if isinstance(value, dict):
                next_level += value.values()
            elif isinstance(value, list):
                next_level += value
            if len(next_level) > _MAX_VALUES:
                return True
        level = next_level
    return bool(level)
