"""What these benchmarks share: timing a training command, and scoring what it saved."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

import plsc
from benchmarks.harness import KEEP_FREED_MEMORY
from plsc import launcher
from plsc.backbones import Architecture
from plsc.backbones.embedder import WeightsEmbedder
from plsc.checkpoint import open_checkpoint
from plsc.evaluation import Embedder, Options, open_target
from plsc.settings import load_settings
from plsc.settings.values import Size, sides

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Run:
    folder: Path
    started: float
    seconds: float
    peak_gib: float  # of the largest process

    def records(self) -> list[dict]:
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    def saved(self) -> dict[float, Path]:
        """Each checkpoint, by the minutes from the command's start until it was written."""
        return {
            (path.stat().st_mtime - self.started) / 60: path for path in sorted(self.folder.glob("step-*"))
        }


def train(
    folder: Path, flags: list[str], *, peer: str = "", ranks: int = 1, stop: Callable[[], bool] = bool
) -> Run:
    """With the trainer, or with that form of the baseline. It gets SIGTERM once `stop()` is true."""
    script = ["-m", "benchmarks.baseline.training", peer] if peer else [ROOT / "tools/train.py"]
    command = [*launcher.command(ranks, f"{folder}.ranks"), *script, *flags, f"--output={folder}"]
    environment = {
        **launcher.child_environment(),
        **(KEEP_FREED_MEMORY if peer else {}),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    folder.parent.mkdir(parents=True, exist_ok=True)
    started = time.time()
    peak = 0
    stopped = False
    with open(f"{folder}.log", "a") as log:
        process = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):
                peak = max(peak, *map(_peak_kib, [process, *process.children(recursive=True)]))
            if not stopped and stop():
                stopped = True
                process.terminate()
            time.sleep(0.5)
    if process.returncode and not stopped:
        sys.exit(f"the run failed; see {folder}.log")
    return Run(folder, started, time.time() - started, peak / 2**20)


def common_start(folder: Path, flags: list[str]) -> list[str]:
    """Make the recipe's initial weights and centres once. Returns the flags that start a run from them."""
    start = train(folder, [*flags, "--train_num=1 step", "--lr=0"])
    return [f"--pretrained={start.folder}", "--pretrained_centers=True", "--center_init=random"]


def _peak_kib(process: psutil.Process) -> int:
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])


def embedder(saved: Path) -> Embedder:
    """Of a checkpoint, or of the weights that the peer saved under the recipe `glyphs`."""
    plsc.init()
    if saved.is_dir():
        return open_checkpoint(saved).embedder()
    return WeightsEmbedder(Architecture.of(load_settings("glyphs", {"data_dir": "."})), dict(np.load(saved)))


@dataclass
class RawPixels:
    """The baseline: an image's grey levels, less their mean."""

    image_size: Size

    @property
    def embedding_size(self) -> int:
        return int(np.prod(sides(self.image_size)))

    def __call__(self, images: np.ndarray) -> np.ndarray:
        grey = images[:, 0].reshape(len(images), -1)
        return grey - grey.mean(axis=1, keepdims=True)


def error(model: Embedder, data: Path) -> float:
    """The rank-1 error on the set's left-out classes and typefaces, in percent."""
    summary = open_target(data, "unseen").evaluate(model, Options(mirror=False, batch_size=256)).summary
    return 100 * (1 - summary["rank1"])
