"""The parts that run the tests that have CUDA cases."""

from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from .results import Part
from .workspace import Workspace

# pytest writes its results when it is interrupted, but not when it is killed.
_GRACE_SECONDS = 10
TEST_FILES = {
    "tests": ["tests/integration/test_device.py"],
    "offload-tests": ["tests/zero/test_activations.py", "tests/update/test_state_placement.py"],
}


def run_device_tests(workspace: Workspace, name: str, part: Part, deadline: float) -> None:
    file = workspace.folder / f"{name}.xml"
    selection = [*TEST_FILES[name], "-k", "sim" if workspace.simulated else "cuda"]
    options = ["--verbose", "--durations=5", f"--junitxml={file}", f"--basetemp={workspace.folder / 'tests'}"]
    # A warning from this machine's drivers or libraries says nothing about the results.
    options.append("--override-ini=filterwarnings=")
    outcome = workspace.python(
        ["-m", "pytest", *selection, *options], deadline - _GRACE_SECONDS, grace_seconds=_GRACE_SECONDS
    )
    part.notes.append(f"`pytest {' '.join(selection)}`")
    record_tests(part, file, outcome.failure)
    print(*(f"  {note}" for note in part.notes), sep="\n")


def record_tests(part: Part, junit_file: Path, failure: str | None) -> None:
    """Note the counts and each test that did not pass. A run in which none passed has failed."""
    counts: Counter[str] = Counter()
    # One broken launch fails many tests with one message.
    tests_by_message: dict[tuple[str, str], list[str]] = {}
    cases = ElementTree.parse(junit_file).iter("testcase") if junit_file.exists() else []
    for case in cases:
        # The test that was running at an interrupt has no name.
        if "name" not in case.attrib:
            continue
        problem = next((child for child in case if child.tag in ("failure", "error", "skipped")), None)
        if problem is None:
            counts["passed"] += 1
            continue
        verdict = "skipped" if problem.tag == "skipped" else "failed"
        counts[verdict] += 1
        message = " ".join(problem.get("message", "").split())
        if len(message) > 500:
            message = f"{message[:150]} ... {message[-350:]}"
        tests_by_message.setdefault((verdict, message), []).append(f"`{case.get('name')}`")

    part.notes.append(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped.")
    if failure:
        part.notes.append(f"pytest: {failure}")
    elif not counts["passed"]:
        part.notes.append("No test ran on the device.")
    for (verdict, message), tests in tests_by_message.items():
        part.notes.append(f"{', '.join(tests)} {verdict}: {message}")
    part.failed = bool(failure) or not counts["passed"]
