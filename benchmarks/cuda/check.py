"""The CUDA kernels against float64 NumPy, with only nvcc and PyTorch; then again under compute-sanitizer.

python benchmarks/cuda/check.py
python benchmarks/cuda/check.py --emulate      # on a CPU, with g++ 12 or later
"""

import argparse
import hashlib
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from head import Head, Settings
from library import Library, build

from plsc import reference

# float32 against float64; a few roundings to float16's 11 bits; the same to bfloat16's 8.
FULL, HALF, ROUGH = 2e-4, 5e-3, 3e-2
BASE = Settings(classes=203, dim=24, ratio=0.3, lr=0.01, l2=0.05, sweep_period=3, chunk_logits=13 * 24)
GENTLE = replace(BASE, margins=(1, 0, 0.35), scale=8, lr=1e-3)
PLAIN = replace(BASE, margins=(1, 0, 0), scale=1, normalize=False, lr=0.5)
# Name -> settings, batch, tolerance.
CASES = {
    "ArcFace, three chunks": (BASE, 13, FULL),
    "odd length, Nesterov, decoupled decay": (
        replace(BASE, dim=37, nesterov=True, decoupled_decay=2.0),
        13,
        FULL,
    ),
    "sub-centres and filtering": (replace(BASE, sub_centers=3, threshold=0.25), 13, FULL),
    "one chunk kept, the others recomputed": (replace(BASE, cache_bytes=1300), 13, FULL),
    "more chunks than one launch takes": (
        replace(BASE, ratio=0.8, chunk_logits=8, cache_bytes=2000),
        5,
        FULL,
    ),
    "every class in one wide chunk": (
        replace(GENTLE, classes=1100, dim=8, ratio=1, chunk_logits=None),
        3,
        FULL,
    ),
    "positives above the quota": (replace(BASE, classes=50, ratio=0.1, dim=137), 41, FULL),
    "sampled update, no momentum": (replace(BASE, lazy=False, mu=0), 13, FULL),
    "plain softmax": (PLAIN, 13, FULL),
    "float16 products": (replace(GENTLE, half_products=True), 13, HALF),
    "bfloat16 products": (replace(PLAIN, half_products=True), 13, ROUGH),
    "bfloat16 centres": (replace(GENTLE, table_dtype=torch.bfloat16), 13, ROUGH),
}
LARGE_CASES = {
    "80,000 sampled of 200,000, 512 long": (
        replace(GENTLE, classes=200_000, dim=512, ratio=0.4, half_products=True, chunk_logits=None, lr=0.1),
        1024,
        HALF,
    ),
}
STEPS = 5


def error(actual: torch.Tensor, expected: np.ndarray, origin: np.ndarray | float = 0.0) -> float:
    difference = actual.double().cpu().numpy().reshape(expected.shape) - expected
    return float(abs(difference).max() / abs(expected - origin).max())


def reference_head(s: Settings) -> reference.Head:
    return reference.Head(*s.margins, s.scale, s.normalize, s.threshold)


def training(library: Library, s: Settings, batch: int) -> Iterator[tuple[float, torch.Tensor]]:
    """Errors, each with the tensor that it is of."""
    head, random = Head(library, s), np.random.default_rng(0)
    start = head.centers().cpu().numpy().reshape(s.classes, s.sub_centers, s.dim)
    centers, rule = start.copy(), reference.Momentum(s.mu, s.l2, s.nesterov, s.decoupled_decay)
    for step in range(STEPS):
        features, labels = (
            random.normal(size=(batch, s.dim)).astype("float32"),
            random.integers(s.classes, size=batch),
        )
        labels[-1] = labels[0]
        index, target = head.sample(head.tensor(labels), reference.sampling_stream(0, 0))
        sample = reference.sample(labels, s.classes, s.ratio, 0, step, 1)
        is_right = sorted(sample) == sorted(index.tolist()) and index[target].tolist() == labels.tolist()
        yield 0.0 if is_right else np.inf, index

        loss, by_features, by_centers = reference_head(s)(features.astype(float), labels, centers, sample)
        if s.table_dtype == torch.float32 and step == 0:
            by_rows = torch.empty(len(index), s.sub_centers * s.dim, device=library.device)
            head.step(head.tensor(features), index, target, by_rows)
            yield error(by_rows, by_centers[index.tolist()]), by_rows
        results = head.step(head.tensor(features), index, target)
        for actual, expected in zip(results, (np.array(loss), by_features), strict=True):
            yield error(actual, expected), actual
        rule.step(centers, by_centers, s.lr, np.s_[:] if s.lazy else sample)
    yield error(head.centers(), centers, start), head.centers()


def far_rows(library: Library) -> Iterator[tuple[float, torch.Tensor]]:
    """The last rows of a table of more than 2^31 numbers. The rest of it is never touched."""
    s = replace(GENTLE, classes=2**22 + 64, dim=512, lazy=False, mu=0, table_dtype=torch.bfloat16, lr=0.1)
    first = s.classes - 16
    head, features = Head(library, s, filled_from=first), np.random.default_rng(0).normal(size=(4, s.dim))
    start, labels = head.centers(first).cpu().numpy()[:, None], np.array([0, 5, 9, 15])
    loss, _, by_centers = reference_head(s)(features, labels, start, np.arange(16))
    actual, _ = head.step(
        head.tensor(features).float(), head.tensor(first + np.arange(16)), head.tensor(labels)
    )
    yield error(actual, np.array(loss)), actual
    yield error(head.centers(first), start - s.lr * (by_centers + s.l2 * start), start), head.centers(first)


def compare(library: Library, large: bool) -> bool:
    """Prints a line for each case, with a digest of its results: equal runs give equal lines."""
    cases = {**CASES, **(LARGE_CASES if large else {})}
    runs = {name: (training(library, s, batch), tolerance) for name, (s, batch, tolerance) in cases.items()}
    runs["64-bit offsets"] = far_rows(library), ROUGH
    passed = True
    for name, (run, tolerance) in runs.items():
        errors, tensors = zip(*run, strict=True)
        digest = hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors)).hexdigest()[
            :8
        ]
        passes = bool(np.max(errors) <= tolerance)
        word = "pass" if passes else "FAIL"
        print(f"{word}  {name}: error {np.max(errors):.1e}, allowed {tolerance:.0e} [{digest}]")
        passed &= passes
    return passed


def sanitize() -> bool:
    # Without PyTorch's pool, each tensor is an allocation whose bounds the sanitizer knows.
    environment, passed = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, True
    for tool in ("memcheck", "racecheck", "synccheck"):
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=plsc"]
        done = subprocess.run([*command, sys.executable, __file__, "--small"], env=environment)
        print(f"{'FAIL' if done.returncode else 'pass'}  compute-sanitizer --tool {tool}")
        passed &= done.returncode == 0
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--emulate", action="store_true", help="run the kernels' source on the CPU")
    parser.add_argument("--asan", action="store_true", help="with --emulate; LD_PRELOAD must hold libasan")
    parser.add_argument("--small", action="store_true", help="skip the large case and compute-sanitizer")
    flags = parser.parse_args()
    if not flags.emulate and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --emulate runs the kernels on the CPU")
    sys.stdout.reconfigure(line_buffering=True)
    torch.backends.cuda.matmul.allow_tf32 = False
    library = Library(build(flags.emulate, flags.asan), "cpu" if flags.emulate else "cuda")
    whole = not (flags.emulate or flags.small)
    passed = compare(library, large=whole) & (not whole or sanitize())
    print("PASS" if passed else "FAIL")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
