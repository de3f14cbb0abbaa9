"""The host's time between two steps of r100, in which a GPU has nothing to do.

That is the time of the trainer's step with the running of its ops taken out: finding the program in the
executor's cache, feeding, setting the learning rate, and reading the results.
"""

import itertools
import statistics
import time

import numpy as np

import plsc

plsc.init("cpu")

import paddle  # noqa: E402

from passes import patches  # noqa: E402
from plsc.checkpoint.manifest import Progress  # noqa: E402
from plsc.data import GeneratedIdentities, Loader  # noqa: E402
from plsc.settings import load_settings  # noqa: E402
from plsc.training import feeding  # noqa: E402
from plsc.training.model import Model  # noqa: E402
from plsc.training.schedule import Schedule  # noqa: E402


def main() -> None:
    # Stock ops in the backbone, as on a GPU.
    flags = {"use_synthetic_dataset": "True", "num_classes": "1000", "kernels": "graph"}
    settings, data = load_settings("ms1mv2_r100", flags), GeneratedIdentities(1000)
    type(plsc.device.current()).free_bytes = lambda _: 2**40  # No op runs.
    model = Model(settings, data.num_classes, Schedule(settings, 1, len(data), Progress()))
    batch, steps = next(Loader(data, settings.batch_size).batches(raw=True)), itertools.count()
    answer = [np.zeros(value.shape, "float32") for value in model._fetches]
    paddle.base.executor._StandaloneExecutor.run = lambda *_: answer

    def milliseconds() -> float:
        times = []
        for step in itertools.islice(steps, 100):
            start = time.perf_counter()
            model.run(step, 0, batch, 0)
            times.append(time.perf_counter() - start)
        return 1e3 * statistics.median(times)

    print(f"{milliseconds():.1f} ms")
    patches._notes[model._program] = patches._Notes()
    feeding.host_tensor = lambda array: paddle.base.executor._as_lodtensor(array, paddle.CPUPlace())
    print(f"{milliseconds():.1f} ms if Paddle prints the program and copies the batch")


if __name__ == "__main__":
    main()
