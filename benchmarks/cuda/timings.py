"""Time every row for every contender, and print each figure as a line of JSON as soon as it is known.

run.py starts this, and ends it at its deadline. So the rows that need `torch.compile` come last.
"""

import argparse
import gc
import json
import statistics
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from operator import methodcaller

import torch
from torch._inductor import config as inductor_config

from benchmarks.cuda.steps import Contender, Faces, Step
from plsc.timing.clock import seconds_of

CONTENDERS = {"ours": "Our kernels", "tuned": "Tuned PyTorch", "plain": "Plain PyTorch"}
WARM_UP_STEPS = 3
TIMED_STEPS = 10

R50 = Faces((3, 4, 14, 3))
R100 = Faces((3, 13, 30, 3))
TINY = Faces((2,), batch=2, width=8, side=4)


@dataclass(frozen=True)
class Row:
    table: str
    label: str
    make: Callable[[Contender], Step]


def head(classes: int, ratio: float, batch: int, optimizer: str, dim: int = 512) -> Row:
    label = f"{classes:,} classes, ratio {ratio}, batch {batch:,}, {optimizer}"
    return Row("gpu head", label, methodcaller("head", classes, dim, ratio, batch, optimizer))


def iresnet(name: str, faces: Faces) -> Row:
    return Row("gpu backbones", f"{name}, batch {faces.batch}", methodcaller("iresnet", faces))


def blocks(name: str, batch: int, tokens: int, width: int, depth: int, gelu: bool) -> Row:
    label = f"The blocks of {name}, batch {batch}"
    return Row("gpu backbones", label, methodcaller("blocks", batch, tokens, width, depth, gelu))


def whole_step(name: str, faces: Faces, classes: int, ratio: float) -> Row:
    label = f"{name}, {classes:,} classes a rank, ratio {ratio}"
    return Row("gpu steps", label, methodcaller("whole_step", faces, classes, ratio))


HEADS = [(257_488, 0.2, 1024), (2_000_000, 0.1, 1024), (6_000_000, 0.1, 1024), (500_000, 0.1, 8192)]
ROWS = [
    whole_step("r50", R50, 11_679, 1),
    whole_step("r100", R100, 257_488, 0.2),
    whole_step("r100", R100, 2_000_000, 0.1),
    iresnet("r50", R50),
    iresnet("r100", R100),
    blocks("the face ViT-B", 256, 144, 512, 24, False),
    blocks("ViT-B/16", 128, 197, 768, 12, True),
    *(head(*sizes, optimizer) for optimizer in ("momentum", "adamw") for sizes in HEADS),
]
TINY_ROWS = [
    whole_step("a tiny IResNet", TINY, 40, 1),
    iresnet("a tiny IResNet", TINY),
    blocks("a tiny ViT", 2, 3, 64, 2, True),
    *(head(100, 0.2, 8, optimizer, dim=8) for optimizer in ("momentum", "adamw")),
]
# These have every layer of the backbones above, and need little memory.
REHEARSALS = [
    iresnet("r18", Faces((2, 2, 2, 2))),
    blocks("the face ViT-B", 256, 144, 512, 2, False),
    blocks("ViT-B/16", 128, 197, 768, 2, True),
]


def on_a_gpu(step: Step, as_graph: bool) -> float:
    """The median in milliseconds."""
    for _ in range(WARM_UP_STEPS):
        step()
    if as_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            step()
    run = graph.replay if as_graph else step
    run()
    # The host never waits between steps, as in training.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(TIMED_STEPS + 1)]
    events[0].record()
    for event in events[1:]:
        run()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(events[i].elapsed_time(events[i + 1]) for i in range(TIMED_STEPS))


def on_the_emulator(step: Step) -> float:
    step()
    return 1e3 * seconds_of(step)


def figure(row: Row, contender: Contender) -> float | str:
    try:
        if contender.device == "cpu":
            return on_the_emulator(row.make(contender))
        return on_a_gpu(row.make(contender), as_graph=contender.name != "plain")
    except torch.OutOfMemoryError:
        return "out of memory"
    except Exception:
        traceback.print_exc()
        return "failed"


def rehearse(row: Row, device: str) -> None:
    """The GPU is busy meanwhile, so the launch shapes that seem fastest now must not be kept."""
    inductor_config.autotune_local_cache = False
    row.make(Contender("tuned", device))()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("--rehearse", type=int, help="only fill the compiler's cache for one of REHEARSALS")
    flags = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    # All units are one function to the compiler, and so are all heads.
    torch._dynamo.config.cache_size_limit = 64
    if flags.device == "cuda":
        # A graph cannot be captured on the default stream.
        torch.cuda.set_stream(torch.cuda.Stream())
    if flags.rehearse is not None:
        rehearse(REHEARSALS[flags.rehearse], flags.device)
        return
    for name in ("ours", "plain", "tuned"):
        for row in ROWS if flags.device == "cuda" else TINY_ROWS:
            print(json.dumps([row.label, name, figure(row, Contender(name, flags.device))]), flush=True)
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
