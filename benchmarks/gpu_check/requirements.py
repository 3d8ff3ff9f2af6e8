"""Choose the carried wheels that this machine needs, and name what none of them supplies."""

import configparser
import tomllib
import zipfile
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import canonicalize_name, parse_wheel_filename

# tensorboard needs these to show a log, and not to write one.
_VIEWER_ONLY = {"grpcio", "markdown", "pillow", "tensorboard-data-server", "werkzeug"}


@dataclass
class Selection:
    wheels: dict[str, Path] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    # Installed at a version that a requirement rules out, with no wheel to replace it.
    unsupported: list[str] = field(default_factory=list)


def project_requirements(checkout: Path, with_tests: bool) -> list[str]:
    setup = configparser.ConfigParser()
    setup.read(checkout / "setup.cfg")
    lines = setup["options"]["install_requires"].splitlines()
    lines += tomllib.loads((checkout / "pyproject.toml").read_text())["build-system"]["requires"]
    if with_tests:
        lines += ["pytest>=8", *setup["options.extras_require"]["lora"].splitlines()]
    return [line for line in lines if line]


def select_wheels(requirements: list[str], folder: Path) -> Selection:
    """Meet the requirements and all of theirs, each with the machine's own package wherever that will do."""
    carried = _wheels_for_this_python(folder)
    selection = Selection()
    pending = [Requirement(line) for line in requirements]
    seen = set()
    while pending:
        requirement = pending.pop(0)
        name = canonicalize_name(requirement.name)
        label = f"{name}{requirement.specifier}"
        if (label, *requirement.extras) in seen or name in _VIEWER_ONLY:
            continue
        seen.add((label, *requirement.extras))

        installed = next(iter(metadata.distributions(name=name)), None)
        wheel = _distribution_in(carried[name]) if name in carried else None
        if name not in selection.wheels and _meets(installed, requirement):
            # Whoever installed it saw to its needs, but perhaps not to those of its extras.
            pending += _needs(installed, requirement.extras) if requirement.extras else []
        elif _meets(wheel, requirement):
            selection.wheels[name] = carried[name]
            pending += _needs(wheel, {"", *requirement.extras})
        elif installed:
            selection.unsupported.append(f"{label} (found {installed.version})")
        else:
            selection.missing.append(label)
    return selection


def _wheels_for_this_python(folder: Path) -> dict[str, Path]:
    supported = set(sys_tags())
    wheels = {}
    for file in folder.glob("*.whl"):
        name, _, _, tags = parse_wheel_filename(file.name)
        if tags & supported:
            wheels[name] = file
    return wheels


def _distribution_in(wheel: Path) -> metadata.Distribution:
    (folder,) = (entry for entry in zipfile.Path(wheel).iterdir() if entry.name.endswith(".dist-info"))
    return metadata.PathDistribution(folder)


def _meets(distribution: metadata.Distribution | None, requirement: Requirement) -> bool:
    return distribution is not None and requirement.specifier.contains(distribution.version, prereleases=True)


def _needs(distribution: metadata.Distribution, extras: set[str]) -> list[Requirement]:
    needs = []
    for line in distribution.requires or []:
        need = Requirement(line)
        if need.marker is None or any(need.marker.evaluate({"extra": extra}) for extra in extras):
            needs.append(need)
    return needs
