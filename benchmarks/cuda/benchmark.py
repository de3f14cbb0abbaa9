"""Time the whole head step on the CUDA kernels, beside the PyTorch baselines and the three matrix products.

All multiply in float16 and keep centres and momentum in float32. It needs only nvcc and PyTorch.
"""

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from head import Head, Settings
from library import Library, build

from plsc.timing import peers

WARM_UP_STEPS = 3


def ours(library: Library, settings: Settings, batch: int) -> peers.Step:
    head, features = Head(library, settings), torch.randn(batch, settings.dim, device=library.device)

    def step() -> None:
        labels = torch.randint(settings.classes, (batch,), device=library.device)
        head.step(features, *head.sample(labels))

    return step


def autocast(peer: Callable[..., peers.Step], *sizes: int, device: str) -> peers.Step:
    return torch.autocast(device, torch.float16)(peer(*sizes, device))


def median_seconds(step: peers.Step, steps: int, wait: Callable[[], None]) -> float:
    times = []
    for _ in range(WARM_UP_STEPS + steps):
        start = time.perf_counter()
        step()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times[WARM_UP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num_classes", type=int, nargs="+", default=[2_000_000, 10_000_000])
    parser.add_argument("--embedding_size", type=int, default=512)
    parser.add_argument("--batch_size", type=int, default=1024)
    parser.add_argument("--sample_ratio", type=float, default=0.1)
    parser.add_argument("--chunk_logits", type=int, help="to try another than kChunkLogits")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument(
        "--emulate", action="store_true", help="try this script on a CPU; its times mean nothing"
    )
    flags = parser.parse_args()
    if not flags.emulate and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    device, wait = ("cpu", torch.cpu.synchronize) if flags.emulate else ("cuda", torch.cuda.synchronize)
    library = Library(build(flags.emulate), device)
    print("emulated" if flags.emulate else torch.cuda.get_device_name())
    print("\n| classes | | ms a step | ratio |\n|--:|---|--:|--:|")
    for classes in flags.num_classes:
        sizes = classes, flags.embedding_size, flags.batch_size, int(classes * flags.sample_ratio)
        settings = Settings(
            *sizes[:2], flags.sample_ratio, half_products=True, chunk_logits=flags.chunk_logits
        )
        contenders = {
            "CUDA kernels": partial(ours, library, settings, flags.batch_size),
            "PyTorch, sampled rows": partial(autocast, peers.rows, *sizes, device=device),
            "PyTorch, dense": partial(autocast, peers.dense, *sizes, device=device),
            "only the matrix products": partial(peers.floor, *sizes, device, torch.float16),
        }
        first, step = None, contenders["CUDA kernels"]()
        before = library.launches()
        step()
        print(f"| {classes:,} | launches a step: {library.launches() - before} | | |")
        del step
        for name, make in contenders.items():
            try:
                seconds = median_seconds(make(), flags.steps, wait)
                first = first or seconds
                print(f"| {classes:,} | {name} | {1e3 * seconds:.2f} | {seconds / first:.2f} |", flush=True)
            except torch.cuda.OutOfMemoryError:
                print(f"| {classes:,} | {name} | out of memory | |", flush=True)
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
