"""Check and time the CUDA kernels on a machine with a GPU, nvcc, PyTorch and pytest. Paddle is not needed.

It builds every family, runs its cases against float64 and then under compute-sanitizer, and times the head,
the backbones and a whole step beside plain and tuned PyTorch. It prints Markdown, updates
benchmarks/results.csv, and fails if a check does.
"""

import argparse
import importlib.util
import json
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree

import torch
from torch.backends import cudnn

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from benchmarks import results
from benchmarks.cuda import timings
from benchmarks.cuda.jobs import Job
from plsc.kernels import build
from tests.kernels.standalone import targets

FAMILIES = sorted(build.families("gpu"))
SANITIZER = shutil.which("compute-sanitizer") or str(Path(build.nvcc()).with_name("compute-sanitizer"))
TOOLS = ("memcheck", "racecheck", "synccheck")
LEGEND = """Our kernels are driven from PyTorch, and not by the trainer.
Plain PyTorch has autocast, NCHW images and a dense head, and launches from Python. Tuned PyTorch has
channels-last images, `torch.compile` on each unit or block, a compiled head on the sampled rows only, and
fused SGD. Our kernels and tuned PyTorch are replays of one CUDA graph."""


class Run:
    def __init__(self, emulates: bool, logs: Path, cleanup: ExitStack) -> None:
        self.passed = True
        self._target = "emulator_torch" if emulates else "gpu"
        self._device = "cpu" if emulates else "cuda"
        self.machine = "The emulator" if emulates else torch.cuda.get_device_name()
        self._logs = logs
        self._cleanup = cleanup

    def check(self, deadline: float) -> None:
        is_real = self._device == "cuda"
        rehearsals = [self._rehearse(number) for number in range(len(timings.REHEARSALS)) if is_real]
        with ThreadPoolExecutor(len(FAMILIES)) as pool:
            list(pool.map(lambda family: targets.built(self._target, family), FAMILIES))
        cases = {family: self._cases(family, f"tests/kernels/test_{family}.py") for family in FAMILIES}
        cases["networks"] = self._cases("networks", "benchmarks/cuda/test_networks.py")
        sanitizers = {
            (tool, name): self._sanitize(tool, name) for tool in TOOLS for name in FAMILIES if is_real
        }

        print("\n## Against float64\n\nThe networks' errors are multiples of that of PyTorch's autocast.\n")
        print("| | Result | Cases | Worst errors, each with what is allowed |\n|---|---|--:|---|")
        for name, job in cases.items():
            print(f"| {name} | {self._verdict(job, deadline)} | {summary(job.log.with_suffix('.xml'))} |")
        if is_real:
            print(f"\n## compute-sanitizer\n\n| | {' | '.join(TOOLS)} |\n|---|{'---|' * len(TOOLS)}")
            for family in FAMILIES:
                verdicts = [self._verdict(sanitizers[tool, family], deadline) for tool in TOOLS]
                print(f"| {family} | {' | '.join(verdicts)} |")
        # Nothing else may use the GPU during the timings.
        for job in rehearsals:
            job.wait(deadline)

    def measure(self, deadline: float, file: Path) -> None:
        job = self._start("timings", [sys.executable, "-m", "benchmarks.cuda.timings", self._device])
        status = job.wait(deadline)
        lines = [json.loads(line) for line in job.log.read_text().splitlines() if line.startswith('["')]
        figures = {(label, name): figure for label, name, figure in lines}
        rows = timings.ROWS if self._device == "cuda" else timings.TINY_ROWS
        print(f"\n## Timings\n\n{LEGEND}")
        for table in dict.fromkeys(row.table for row in rows):
            measured = []
            for row in (row for row in rows if row.table == table):
                cells = {name: figures.get((row.label, name), "left out") for name in timings.CONTENDERS}
                for name, cell in cells.items():
                    if isinstance(cell, str):
                        print(f"\n{row.label}, {timings.CONTENDERS[name]}: {cell}")
                    else:
                        measured.append(self._figure(row, name, cell))
            if measured:
                print(f"\n### {table}\n\n{results.markdown(measured)}")
                results.record(measured, file)
        if status is None:
            print("\nThe time ran out before the figures that are left out. `--minutes` gives more.")
        if status or "failed" in figures.values():
            self._fail(job)

    def _figure(self, row: timings.Row, contender: str, milliseconds: float) -> results.Figure:
        return results.Figure(
            table=row.table,
            case=row.label,
            contender=timings.CONTENDERS[contender],
            kind="ours" if contender == "ours" else "peer",
            ms=milliseconds,
            fastest_ms=None,
            slowest_ms=None,
            peak_gib=None,
            machine=self.machine,
            versions=f"CUDA {torch.version.cuda}, cuDNN {cudnn.version()}, torch {torch.__version__}",
        )

    def _start(self, name: str, command: list[str], **variables: str) -> Job:
        job = Job(command, self._logs / f"{name}.log", **variables)
        self._cleanup.callback(job.end)
        return job

    def _rehearse(self, number: int) -> Job:
        """`torch.compile` is slow, so its cache is filled while the checks run."""
        command = [sys.executable, "-m", "benchmarks.cuda.timings", self._device, f"--rehearse={number}"]
        return self._start(f"rehearsal-{number}", command, TORCHINDUCTOR_COMPILE_THREADS="4")

    def _cases(self, name: str, file: str) -> Job:
        options = [f"--junitxml={self._logs / name}.xml", "--override-ini=junit_family=legacy"]
        # For the large shapes, the reference takes seconds of a core.
        if self._device == "cuda" and name in ("batch_norm", "tokens") and importlib.util.find_spec("xdist"):
            options += ["-p", "xdist.plugin", "--numprocesses=3"]
        return self._start(name, [*pytest_command(file), *options], **pytest_variables(self._target))

    def _sanitize(self, tool: str, family: str) -> Job:
        sanitizer = [SANITIZER, "--tool", tool, "--error-exitcode", "1", "--print-limit", "20"]
        pytest = [*pytest_command(f"tests/kernels/test_{family}.py"), "-k", "not same_bits"]
        # Without PyTorch's pool, each tensor is an allocation whose bounds the sanitizer knows.
        variables = pytest_variables("gpu_sanitized") | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return self._start(
            f"{tool}-{family}", [*sanitizer, "--kernel-name", "kns=plsc", *pytest], **variables
        )

    def _verdict(self, job: Job, deadline: float) -> str:
        status = job.wait(deadline)
        if status == 0:
            return "pass"
        self._fail(job)
        return "FAIL: out of time" if status is None else "FAIL"

    def _fail(self, job: Job) -> None:
        self.passed = False
        print(f"The end of {job.log}:\n{job.last_lines()}", file=sys.stderr)


def pytest_command(file: str) -> list[str]:
    return [sys.executable, "-m", "pytest", "--quiet", "--tb=line", "-p", "no:cacheprovider", file]


def pytest_variables(target: str) -> dict[str, str]:
    return {"PLSC_KERNEL_TARGETS": target, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}


def summary(report: Path) -> str:
    """Two cells: the number of cases that ran, and the worst error under each tolerance."""
    if not report.exists():
        return "|"
    ran = [case for case in ElementTree.parse(report).iter("testcase") if case.find("skipped") is None]
    worst: dict[float, float] = {}
    for recorded in (each for case in ran for each in case.iter("property")):
        error, allowed = map(float, recorded.attrib["value"].split())
        worst[allowed] = max(worst.get(allowed, 0), error)
    return f"{len(ran)} | " + ", ".join(f"{worst[allowed]:.1e} ({allowed:g})" for allowed in sorted(worst))


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--emulate", action="store_true", help="tiny sizes on the CPU; the times mean nothing"
    )
    parser.add_argument(
        "--minutes", type=float, default=9, help="end after this long, and say what is missing"
    )
    parser.add_argument("--only", choices=["checks", "timings"], help="leave the other part out")
    parser.add_argument("--logs", type=Path, help="a folder for the logs; by default a temporary one")
    flags = parser.parse_args()
    if not flags.emulate and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --emulate runs the kernels on the CPU")
    if not flags.emulate and flags.only != "timings" and not shutil.which(SANITIZER):
        parser.error("the checks need compute-sanitizer, on the PATH or beside nvcc")
    logs = (flags.logs or Path(tempfile.mkdtemp(prefix="plsc-cuda-"))).resolve()
    logs.mkdir(parents=True, exist_ok=True)

    deadline = start + 60 * flags.minutes
    with ExitStack() as cleanup:
        run = Run(flags.emulate, logs, cleanup)
        print(f"# {run.machine}, with PyTorch {torch.__version__}", flush=True)
        if flags.only != "timings":
            # Slow checks must leave some time for the timings.
            run.check(deadline if flags.only else start + 0.6 * (deadline - start))
            sys.stdout.flush()
        if flags.only != "checks":
            run.measure(deadline, logs / "results.csv" if flags.emulate else results.FILE)
    verdict = "PASS" if run.passed else "FAIL"
    print(f"\n{verdict} after {time.monotonic() - start:.0f} s. The logs are in {logs}.")
    return int(not run.passed)


if __name__ == "__main__":
    sys.exit(main())
