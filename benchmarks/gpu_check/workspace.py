"""A scratch copy of the checkout, installed in a scratch venv that sees the machine's packages behind its own."""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from . import SetupError
from .watchdog import Outcome, supervise
from .workloads import GIB

CHECKOUT = Path(__file__).resolve().parents[2]
WHEELS = CHECKOUT / ".gpu-wheels"

_FILES = ("setup.py", "setup.cfg", "pyproject.toml", "MANIFEST.in", "README.md")
_FOLDERS = ("dstrainer", "ds_configs", "launch", "tests", "benchmarks/gpu_check")
# Left to the system, the supervising process and the error of the estimates.
_RESERVED_HOST_BYTES = 3 * GIB


class Workspace:
    """Everything that it builds or caches is under `folder`, so a killed build leaves no lock behind."""

    # What `prepare` finds out: the rows of the report's table of the machine, and the memory that a run may take.
    description: dict[str, str]
    host_bytes: int
    device_bytes: int

    def __init__(self, folder: Path, log_file: Path, simulated: bool, offload_dir: Path | None = None) -> None:
        self.folder = folder
        self.offload_dir = offload_dir
        self.simulated = simulated
        self.extensions = folder / "extensions"
        self._log_file = log_file
        self._source = folder / "source"
        self._venv = folder / "venv"

    def prepare(self, deadline: float, with_tests: bool) -> None:
        """Install what the machine lacks, build the kernel, and look at the hardware."""
        _check_tools()
        self._make_venv()
        if not self.simulated:
            self._check_for_gpu(deadline)
        unsupported = self._install(deadline, with_tests)

        file = self.folder / "machine.json"
        self._require("start dstrainer on the device", self.job("probe", file), deadline)
        machine = json.loads(file.read_text())
        self.host_bytes = machine["host_bytes"] - _RESERVED_HOST_BYTES
        self.device_bytes = machine["device_bytes"]
        self.description = machine["description"]
        self.description["Commit"] = _commit()
        self.description["Digest of the sources"] = self._digest()
        if unsupported:
            self.description["Versions outside their bounds"] = "; ".join(unsupported)

    def job(self, module: str, *arguments: object) -> list[object]:
        """The arguments for Python that run one of `jobs` on the device."""
        simulation = ["-m", "simulated_device"] if self.simulated else []
        return [*simulation, "-m", f"gpu_check.jobs.{module}", *arguments]

    def python(self, arguments: list[object], deadline: float, **limits: Any) -> Outcome:
        """Run the scratch Python under the watchdog, and add its output to the log."""
        command = [str(self._venv / "bin/python"), *map(str, arguments)]
        outcome = supervise(command, deadline, cwd=self._source, env=self._environment(), **limits)
        with self._log_file.open("a", encoding="utf-8") as log:
            log.write(f"$ {shlex.join(command)}\n{outcome.output}\n[{outcome.failure or 'succeeded'}]\n\n")
        return outcome

    def _require(self, purpose: str, arguments: list[object], deadline: float) -> None:
        outcome = self.python(arguments, deadline)
        if outcome.failure:
            raise SetupError(f"cannot {purpose}: {outcome.failure}. The output is in {self._log_file}.")

    def _make_venv(self) -> None:
        for name in _FOLDERS:
            built = shutil.ignore_patterns("__pycache__", "*.so")
            shutil.copytree(CHECKOUT / name, self._source / Path(name).name, ignore=built)
        for name in _FILES:
            shutil.copy(CHECKOUT / name, self._source)

        venv.create(self._venv, symlinks=True)
        # system_site_packages would miss the machine's packages where they are in a venv themselves.
        lines = []
        for entry in sys.path:
            if Path(entry).resolve() not in (Path.cwd(), CHECKOUT / "benchmarks"):
                lines.append(f"import site; site.addsitedir({os.fspath(Path(entry).absolute())!r})\n")
        # pip runs from its wheel on a machine that has none.
        lines += [f"{wheel}\n" for wheel in WHEELS.glob("pip-*.whl")]
        packages = sysconfig.get_path("purelib", "venv", {"base": self._venv})
        Path(packages, "machine.pth").write_text("".join(lines))

    def _check_for_gpu(self, deadline: float) -> None:
        program = "import sys, torch; torch.accelerator.is_available() or sys.exit('torch finds no GPU')"
        outcome = self.python(["-c", program], deadline)
        if outcome.failure:
            raise SetupError(
                f"{sys.executable} cannot use a GPU ({outcome.failure}). Check nvidia-smi and CUDA_VISIBLE_DEVICES, "
                "set PYTHON to an interpreter with a CUDA build of torch, or rehearse with --simulated."
            )

    def _install(self, deadline: float, with_tests: bool) -> list[str]:
        """Return the requirements that stay unmet by an installed version; the run will show whether that matters."""
        # It needs `packaging`, which transformers brings.
        from .requirements import project_requirements, select_wheels

        selection = select_wheels(project_requirements(CHECKOUT, with_tests), WHEELS)
        if selection.missing:
            version = sysconfig.get_python_version()
            raise SetupError(
                f"neither {sys.executable} nor {WHEELS} has {', '.join(selection.missing)}. Run "
                f"`launch/gpu_wheels.sh {version}` where there is a network and bring that folder. If it lacks some of "
                "them even then, add their wheels to it."
            )
        for requirement in selection.unsupported:
            print(f"warning: going on without {requirement}")

        install = ["-m", "pip", "--isolated", "install", "--no-index", "--no-deps", "--ignore-installed"]
        install += ["--no-cache-dir", "--no-compile", "--disable-pip-version-check"]
        if selection.wheels:
            print(f"Installing into {self.folder}: {', '.join(sorted(selection.wheels))}")
            self._require("install the wheels", [*install, *selection.wheels.values()], deadline)
        print("Building the kernel")
        self._require("build the kernel", [*install, "--no-build-isolation", "--editable", "."], deadline)
        return selection.unsupported

    def _environment(self) -> dict[str, str]:
        environment = dict(os.environ)
        # One rank on one node, whatever job this runs in, with DeepSpeed's own choice of accelerator.
        for name in ("DS_ACCELERATOR", "RANK", "WORLD_SIZE", "LOCAL_RANK", "SLURM_STEP_NUM_TASKS"):
            environment.pop(name, None)
        # The machine's packages may be read-only and come without bytecode, which makes every start slow.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        environment.setdefault("PYTHONPYCACHEPREFIX", str(self.folder / "bytecode"))
        return environment | {
            # DeepSpeed's builds look for ninja here.
            "PATH": os.pathsep.join([str(self._venv / "bin"), sysconfig.get_path("scripts"), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join([str(self._source), str(self._source / "tests" / "support")]),
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            # cuBLAS is deterministic only with a fixed workspace.
            "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
            "HF_HUB_OFFLINE": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "TORCH_EXTENSIONS_DIR": str(self.extensions),
            "TRITON_CACHE_DIR": str(self.folder / "triton"),
            "HF_HOME": str(self.folder / "hub"),
            "DSTRAINER_CACHE": str(self.folder / "tokens"),
        }

    def _digest(self) -> str:
        """Identifies the code that ran, also in a copy without its git history."""
        digest = hashlib.sha256()
        for folder in ("dstrainer", "ds_configs"):
            for file in sorted((self._source / folder).rglob("*")):
                if file.suffix in (".py", ".cpp", ".h", ".json"):
                    digest.update(file.read_bytes())
        return digest.hexdigest()[:12]


def _check_tools() -> None:
    for package in ("torch", "transformers", "packaging"):
        if find_spec(package) is None:
            raise SetupError(f"{sys.executable} has no {package}. Set PYTHON to an interpreter that has.")
    if "CXX" not in os.environ and shutil.which("c++") is None:
        raise SetupError("there is no C++ compiler on the PATH. The optimizers' kernels need g++.")


def _commit() -> str:
    if shutil.which("git") is None or not (CHECKOUT / ".git").exists():
        return "unknown"
    command = ["git", "--no-optional-locks", "-C", str(CHECKOUT)]
    commit = subprocess.run([*command, "rev-parse", "--short", "HEAD"], capture_output=True, text=True).stdout.strip()
    changes = subprocess.run([*command, "status", "--porcelain"], capture_output=True, text=True).stdout
    if changes:
        return f"{commit}, with uncommitted changes"
    return commit or "unknown"
