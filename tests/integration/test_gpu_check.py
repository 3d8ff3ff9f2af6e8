"""launch/gpu_check.sh on the simulated device, and the ways in which its runs can fail."""

import json
import sys
import time
import zipfile
from dataclasses import asdict, replace

import psutil
import pytest

from benchmarks.gpu_check import SetupError
from benchmarks.gpu_check.benchmark import run_benchmark
from benchmarks.gpu_check.device_tests import TEST_FILES, record_tests
from benchmarks.gpu_check.features import FEATURES, run_feature
from benchmarks.gpu_check.footprint import Capacity
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.requirements import select_wheels
from benchmarks.gpu_check.results import Part, Row
from benchmarks.gpu_check.watchdog import Outcome, supervise
from benchmarks.gpu_check.workloads import GIB, LLAMA_1B, LLAMA_8B, SIDES, Workload, sides_of
from benchmarks.gpu_check.workspace import Workspace
from dstrainer import TrainConfig
from launching import CHECKOUT, run


def gpu_check(*arguments, **env):
    # The empty prefix has it use this venv's bytecode, and not compile its own.
    command = [CHECKOUT / "launch/gpu_check.sh", *arguments]
    return run(command, timeout=1200, PYTHON=sys.executable, PYTHONPYCACHEPREFIX="", **env)


def table_rows(report, first_cell):
    """The other cells of each row that starts with that one."""
    rows = []
    for line in report.splitlines():
        if line.startswith(f"| {first_cell} |"):
            rows.append([cell.strip() for cell in line.split("|")[2:-1]])
    return rows


def python(program, seconds=60, **limits):
    return supervise([sys.executable, "-S", "-c", program], time.monotonic() + seconds, **limits)


def test_a_benchmark_runs_to_its_end_and_joins_the_earlier_parts(tmp_path):
    earlier = Report(tmp_path, simulated=True)
    earlier.start_part("tests", {"Device": "another"}).notes.append("A note of the earlier part.")
    earlier.write()
    kernels = {file: file.stat().st_mtime_ns for file in CHECKOUT.glob("dstrainer/optim/*.so")}

    result = gpu_check("--simulated", "--out", tmp_path, "--minutes", 18, "8b-cut-zero2")

    assert result.returncode == 0, result.stdout + (tmp_path / "log.txt").read_text()
    assert sorted(file.name for file in tmp_path.iterdir()) == ["log.txt", "report.md", "results.json"]
    assert kernels == {file: file.stat().st_mtime_ns for file in CHECKOUT.glob("dstrainer/optim/*.so")}
    report = (tmp_path / "report.md").read_text()
    assert "Its times mean nothing" in report
    assert "A note of the earlier part." in report
    assert table_rows(report, "tests")[0][0] == "unfinished"
    assert table_rows(report, "8b-cut-zero2")[0][0] == "passed", report
    assert table_rows(report, "Device")[1][0].startswith("sim, ")
    assert "deepspeed 0." in table_rows(report, "Versions")[0][0]
    assert "Cut to 1 of 4 layers" in report

    (ours,) = table_rows(report, "dstrainer, ZeRO-2")
    peer, ratios = table_rows(report, "ZeRO-Offload, ZeRO-2")
    assert ours[-1] == peer[-1] == "measured"
    assert ratios[-1] == "agree"
    our_run, peer_run = json.loads((tmp_path / "results.json").read_text())["parts"]["8b-cut-zero2"]["rows"]
    assert our_run["losses"] == pytest.approx(peer_run["losses"], abs=0.01)
    for figures in (our_run, peer_run):
        assert figures["losses"][-1] < figures["losses"][0] - 0.3
        assert figures["host_peak_bytes"] > figures["device_peak_bytes"] > 0
        for update, step in zip(figures["update_seconds"], figures["step_seconds"], strict=True):
            assert 0 < update < step
    # The update is overlapped by default, so its own time shows from the second step on.
    assert min(our_run["optimizer_seconds"][1:]) > 0
    for update, waited in zip(our_run["update_seconds"], our_run["optimizer_wait_seconds"], strict=True):
        assert update >= waited


def test_it_refuses_a_machine_without_a_gpu(tmp_path):
    result = gpu_check("--out", tmp_path, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 2
    assert "torch finds no GPU" in result.stdout
    assert "--simulated" in result.stdout
    assert not (tmp_path / "report.md").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["70b"], "there is no part '70b'"), (["--minutes", "0"], "--minutes must be a positive number")],
)
def test_it_refuses_bad_arguments(tmp_path, arguments, message):
    result = gpu_check("--out", tmp_path, *arguments)
    assert result.returncode == 2
    assert message in result.stdout


def test_simulated_and_real_results_are_never_mixed(tmp_path):
    Report(tmp_path, simulated=True).write()
    with pytest.raises(SetupError, match="would mix simulated and real"):
        Report(tmp_path, simulated=False)


class BrokenJobs(Workspace):
    """A machine with 128 GiB and an 80 GB card, on which a short program takes each job's place."""

    host_bytes = 120 * GIB
    device_bytes = 78 * GIB

    def python(self, arguments, deadline, **limits):
        return python("raise MemoryError('out of | memory')")


@pytest.mark.parametrize(
    ("name", "peer_result"),
    [
        ("8b", "skipped: it needs about 1"),
        ("1b", "failed: its op did not compile: exit status 1: MemoryError"),
    ],
)
def test_each_side_that_does_not_run_is_a_row_with_its_reason(tmp_path, name, peer_result):
    report = Report(tmp_path / "out", simulated=False)
    part = report.start_part(name, {})
    run_benchmark(BrokenJobs(tmp_path, report.log_file, False), name, part, time.monotonic() + 60, report.write)

    text = report.markdown_file.read_text()
    assert table_rows(text, name)[0][0] == "FAILED"
    assert text.count(r"failed: exit status 1: MemoryError: out of \| memory (0 of") == 2
    for side in SIDES[2:]:
        assert table_rows(text, side.name)[0][6].startswith(peer_result)
    assert "divided by" not in text
    assert "mean nothing" not in text


@pytest.mark.parametrize(("last_loss", "agreement"), [(9.1, "agree"), (11.0, "**DIFFER**")])
def test_figures_and_ratios_leave_out_the_warm_up(tmp_path, last_loss, agreement):
    def row(trainer, seconds, update_seconds, gib, loss):
        losses = [12.0, 12.0, 12.0, 12.0, loss]
        times = {"step_seconds": [99, 99, seconds, seconds, 99], "update_seconds": [99, 99] + [update_seconds] * 3}
        return Row(trainer, 3, losses=losses, host_peak_bytes=gib * GIB, device_peak_bytes=20 * GIB, **times)

    report = Report(tmp_path, simulated=False)
    part = report.start_part("8b", {})
    part.workload = asdict(LLAMA_8B)
    part.rows = [row("dstrainer", 2, 0.5, 60, last_loss), row("Reflow", 8, 1, 150, 9.0)]
    report.write()

    text = report.markdown_file.read_text()
    assert table_rows(text, "dstrainer, ZeRO-3")[0][:5] == ["2,048", "0.500", "60.00", "20.00", "12.000"]
    assert table_rows(text, "Reflow, ZeRO-3")[1] == ["4.00", "0.50", "0.40", "1.00", agreement]


class ScriptedJobs(BrokenJobs):
    """Each job leaves the usual figures, but for those that `changes(side, workload)` gives."""

    def __init__(self, folder, changes):
        super().__init__(folder, folder / "log.txt", False, folder / "drive")
        self.changes = changes
        self.jobs = []

    def python(self, arguments, deadline, **limits):
        folder = arguments[-1]
        job = json.loads((folder / "job.json").read_text())
        self.jobs.append(job | limits)
        workload = Workload(**job["workload"])
        steps = workload.steps
        figures = {"losses": [12.0] + [9.0] * (steps - 1), "host_peak_bytes": 10 * GIB, "device_peak_bytes": 8 * GIB}
        figures |= {"step_seconds": 4, "update_seconds": 1, "optimizer_seconds": 1, "optimizer_wait_seconds": 1}
        figures |= self.changes(job["side"], workload)
        for name in figures:
            if name.endswith("seconds"):
                figures[name] = [99] * workload.warmup_steps + [figures[name]] * (steps - workload.warmup_steps)
        (folder / "figures.json").write_text(json.dumps(figures))
        return Outcome()


def scripted_part(folder, name, changes):
    """The verdict, the report as a later call reads it back, and the jobs."""
    report = Report(folder / "out", simulated=False)
    part = report.start_part(name, {})
    part.seconds = 1
    workspace = ScriptedJobs(folder, changes)
    run_feature(workspace, name, part, time.monotonic() + 60, report.write)
    Report(folder / "out", simulated=False).write()
    return part.verdict, report.markdown_file.read_text(), workspace.jobs


@pytest.mark.parametrize(("per_parameter", "expected"), [(6.2, "passed"), (6.4, "FAILED")])
def test_the_growth_of_the_host_peak_is_held_to_its_target(tmp_path, per_parameter, expected):
    verdict, text, jobs = scripted_part(
        tmp_path, "host-bytes", lambda _, workload: {"host_peak_bytes": 5 * GIB + per_parameter * workload.parameters}
    )
    assert verdict == expected
    assert text.count(f"from 8 to 16 layers the host peak grows by {per_parameter:.2f} bytes per parameter") == 2
    assert all(job["workload"]["saves"] and job["workload"]["accumulation"] > 1 for job in jobs)


@pytest.mark.parametrize(
    ("name", "figures", "findings"),
    [
        ("overlap", {"step_seconds": 3.3, "optimizer_wait_seconds": 0.1}, ["90% is hidden", "70% of the blocking"]),
        ("activations", {"step_seconds": 4.2, "device_peak_bytes": 5 * GIB}, ["(+5.0%)", "changes by -3.00 GiB"]),
        ("nvme", {"host_peak_bytes": 10 * GIB - 4 * LLAMA_1B.parameters}, ["saves 4.00 bytes"]),
    ],
)
@pytest.mark.parametrize(("last_loss", "expected"), [(9.0, "passed"), (9.000001, "FAILED")])
def test_a_feature_is_measured_against_a_run_without_it(tmp_path, name, figures, findings, last_loss, expected):
    def changes(side, workload):
        if side["variant"] not in ("hidden", "offloaded", "on disk"):
            return {}
        return figures | {"losses": [12.0] + [9.0] * (workload.steps - 2) + [last_loss]}

    verdict, text, jobs = scripted_part(tmp_path, name, changes)
    assert verdict == expected
    assert ("**DIFFER**" in text) == (expected == "FAILED")
    for finding in findings:
        assert finding in text
    without, with_feature = (TrainConfig(**job["side"]["options"]) for job in jobs[:2])
    assert without != with_feature
    assert with_feature.offload_dir == (str(tmp_path / "drive") if name == "nvme" else None)


def test_the_8b_model_gets_only_a_small_machines_memory(tmp_path):
    verdict, _, jobs = scripted_part(tmp_path, "8b-24gb", lambda *_: {})
    assert verdict == "passed"
    assert [job["side"]["stage"] for job in jobs] == [3, 2]
    for job in jobs:
        assert Workload(**job["workload"]).parameters == LLAMA_8B.parameters
        assert job["max_resident_bytes"] == 64e9
        assert ScriptedJobs.device_bytes - job["workload"]["ballast_bytes"] == 23 * GIB


@pytest.mark.parametrize("name", FEATURES)
def test_a_feature_whose_runs_fail_has_failed_and_draws_no_conclusion(tmp_path, name):
    verdict, text, _ = scripted_part(tmp_path, name, lambda *_: {"losses": []})
    assert verdict == "FAILED"
    assert "it stopped early" in text
    assert "are equal" not in text and "target" not in text


def test_the_named_test_files_have_cases_for_cuda():
    for files in TEST_FILES.values():
        for file in files:
            assert '"cuda"' in (CHECKOUT / file).read_text()


def test_the_shapes_have_the_published_sizes():
    assert LLAMA_1B.parameters == 1_235_814_400
    assert LLAMA_8B.parameters == 8_030_261_248


@pytest.mark.parametrize(("host_gib", "device_gib"), [(120, 78), (58, 23), (500, 23)])
@pytest.mark.parametrize("name", ["8b-cut-zero2", "8b-cut-zero3"])
def test_the_cut_is_the_deepest_that_fits(name, host_gib, device_gib):
    capacity = Capacity(host_gib * GIB, device_gib * GIB)
    cut = capacity.deepest(sides_of(name), LLAMA_8B)
    deeper = replace(cut, layers=cut.layers + 1)
    assert not any(capacity.shortfall(side, cut) for side in sides_of(name))
    assert any(capacity.shortfall(side, deeper) for side in sides_of(name))
    assert 18 * cut.parameters < capacity.host_bytes


def test_the_watchdog_ends_a_run_that_takes_too_much_memory():
    outcome = python("import time; block = b'x' * 2**28; time.sleep(60)", max_resident_bytes=GIB / 10)
    assert outcome.failure == "ended by the memory watchdog, above 0.1 GiB"


def test_a_deadline_also_ends_descendants_in_other_sessions():
    child = "subprocess.Popen(['sleep', '60'], start_new_session=True)"
    outcome = python(f"import subprocess, time; print({child}.pid, flush=True); time.sleep(60)", seconds=3)
    assert outcome.failure.startswith("timed out after")
    for process in psutil.process_iter():
        if process.pid == int(outcome.output):
            assert process.status() == psutil.STATUS_ZOMBIE or not psutil.wait_procs([process], 10)[1]


def test_a_crash_is_named_by_its_signal():
    assert python("import os; os.kill(os.getpid(), 9)").failure == "died of SIGKILL"


@pytest.mark.parametrize(
    ("bodies", "failed", "note"),
    [
        (["pass", "pytest.skip('one GPU')"], False, "`test_1` skipped: one GPU"),
        (["pytest.skip('no GPU')"], True, "No test ran on the device."),
        (["pass", "raise ValueError('wrong')"], True, "`test_1` failed: ValueError: wrong"),
    ],
)
def test_the_tests_pass_only_if_one_ran_and_none_failed(tmp_path, bodies, failed, note):
    tests = [f"def test_{number}(): {body}" for number, body in enumerate(bodies)]
    (tmp_path / "test_some.py").write_text("\n".join(["import pytest", *tests]))
    command = [sys.executable, "-m", "pytest", "--junitxml=tests.xml"]
    outcome = supervise(command, time.monotonic() + 120, cwd=tmp_path, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    part = Part({}, "")
    record_tests(part, tmp_path / "tests.xml", outcome.failure)
    assert part.failed == failed
    assert note in part.notes


def write_wheel(folder, name, version, *needs, tag="py3-none-any"):
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {need}" for need in needs)]
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))


def test_only_what_is_missing_or_too_old_is_installed(tmp_path):
    needs = ["psutil>=999", "xxhash", "wanted; extra == 'more'", "unwanted; extra == 'other'"]
    write_wheel(tmp_path, "carried", "1.0", *needs)
    write_wheel(tmp_path, "psutil", "999")
    write_wheel(tmp_path, "xxhash", "999")
    write_wheel(tmp_path, "compiled", "1.0", tag="cp38-cp38-manylinux2014_x86_64")

    selection = select_wheels(["psutil", "carried[more]", "compiled", "torch>=999"], tmp_path)

    assert sorted(selection.wheels) == ["carried", "psutil"]
    assert sorted(selection.missing) == ["compiled", "wanted"]
    assert [text.split(" (")[0] for text in selection.unsupported] == ["torch>=999"]
