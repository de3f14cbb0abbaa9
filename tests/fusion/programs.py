"""A network trained with its layers fused, beside Paddle's built-in ops in float32 and in float64."""

import contextlib
from types import SimpleNamespace

import numpy as np
import paddle
from paddle import nn

from passes import ir
from passes.gradients import differentiate
from plsc import device, fusion, scope
from plsc.fusion.shortcuts import add_shortcut_gradients
from plsc.fusion.variance import unbias_running_variances
from plsc.kernels import operators


@contextlib.contextmanager
def default_dtype(dtype):
    paddle.set_default_dtype(dtype)
    try:
        yield
    finally:
        paddle.set_default_dtype("float32")


def fuse(program, fetchable=()):
    """The reports' notes."""
    here = device.current()
    return " ".join(report.note for report in fusion.fuse(program, here, here.families, fetchable))


def model(make, shape, dtype="float32", input_grad=True, native=False, fetchable=lambda network: []):
    """A training program whose loss weighs every output differently."""
    main = paddle.static.Program()
    startup = paddle.static.Program()
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard(), default_dtype(dtype):
        x = paddle.static.data("x", [-1, *shape], dtype)
        x.stop_gradient = not input_grad
        network = make()
        output = network(x)
        weights = paddle.static.data("weights", output.shape, dtype)
        loss = (output * weights).sum()
        named = fetchable(network)
        notes = ""
        if native:
            notes = fuse(main, None if named is None else [output, *named])
        trained = [parameter for parameter in network.parameters() if not parameter.stop_gradient]
        grads = differentiate([loss], [*trained, x] if input_grad else trained)
        add_shortcut_gradients(main, [each for each in grads if each is not None])
        unbias_running_variances(main)
        pairs = [pair for pair in zip(trained, grads, strict=False) if pair[1] is not None]
        paddle.optimizer.Momentum(1e-4).apply_gradients(pairs)
    names = [value.name for value in network.state_dict().values()]
    fetch = [output, *(each for each in grads if each is not None)]
    return SimpleNamespace(
        main=main, startup=startup, fetch=fetch, names=names, dtype=dtype, network=network, notes=notes
    )


def normal(random, shape):
    return random.standard_normal(shape, np.float32)


def train(built, batches):
    """Every step's output and gradients, then the final parameters and running statistics."""
    random = np.random.default_rng(0)
    executor = paddle.static.Executor(paddle.CPUPlace())
    results = []
    with paddle.static.scope_guard(paddle.static.Scope()):
        executor.run(built.startup)
        for name in built.names:
            shape = scope.read(name).shape
            start = normal(random, shape) / np.float32(np.sqrt(np.prod(shape[1:])))
            is_variance = name.startswith("batch_norm") and name.endswith("w_2")
            scope.write(name, (np.abs(start) + 0.5 if is_variance else start).astype(built.dtype))
        for x in batches:
            weights = normal(random, (len(x), *built.fetch[0].shape[1:]))
            feed = {"x": x.astype(built.dtype), "weights": weights.astype(built.dtype)}
            results += executor.run(built.main, feed, built.fetch)
        return results + [scope.read(name) for name in built.names]


def images(shape, sizes=(5, 2)):
    random = np.random.default_rng(1)
    return [normal(random, (size, *shape)) for size in sizes]


def kinds(program):
    """Our operators by their short names."""
    return [operators.name_of(op) or ir.kind(op) for op in program.global_block().ops]


def check(make, shape, batches=None, input_grad=True):
    """Rewrite, and require results as near to float64 as float32 allows. Returns what was rewritten."""
    batches = batches or images(shape)
    native = model(make, shape, input_grad=input_grad, native=True)
    # The references always compute the input's gradient: Paddle's prelu_grad crashes without it.
    references = [model(make, shape, dtype) for dtype in ("float32", "float64")]
    for reference in references:
        del reference.fetch[len(native.fetch) :]
    stock, exact = (train(reference, batches) for reference in references)
    for ours, theirs, truth in zip(train(native, batches), stock, exact, strict=True):
        # Paddle's own error is the measure where a gradient is a sum that cancels.
        allowed = 1e-5 * np.abs(truth).max() + 4 * np.abs(theirs - truth).max()
        np.testing.assert_allclose(ours, truth, rtol=0, atol=allowed)
    return native


def chain(*makers):
    return lambda: nn.Sequential(*(make() for make in makers))


def cut(value):
    value.stop_gradient = True
    return value
