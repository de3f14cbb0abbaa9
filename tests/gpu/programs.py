"""The programs that a GPU would get, built on the CPU wheel. They can be inspected, but not run."""

import paddle

import plsc
from passes import ir
from plsc.distributed import job
from plsc.kernels import build, choice
from plsc.step import memory


def pretend_gpus(monkeypatch, ranks):
    """The CPU's operators stand in for the CUDA ones: the two share head_signatures.h."""
    monkeypatch.setattr(job, "on_gpu", lambda: True)
    monkeypatch.setattr(job, "world_size", lambda: ranks)
    monkeypatch.setattr(job, "all_gather_json", lambda value: [value] * ranks)
    monkeypatch.setattr(memory, "available_bytes", lambda: 2**40)
    monkeypatch.setattr(build, "load_cuda", lambda _: build.load([build.KERNELS / "head/operators.cc"]))
    monkeypatch.setattr(choice, "_require_agreement", lambda: None)


def step_with(features, minimize=(), **options):
    """The main and startup program of `features()` under a head."""
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
        embedded = features()
        head = plsc.LargeScaleClassifier(100_000, embedded.shape[1], **options)
        loss = head(embedded, paddle.static.data("y", embedded.shape[:1], "int64"))
        optimizer = paddle.optimizer.Momentum(0.1, 0.9, weight_decay=5e-4)
        step = plsc.minimize(optimizer, loss, loss_scaling=plsc.LossScaling(), **dict(minimize))
    return main, startup, step


def ops_of(program, kind=None):
    return [op for op in ir.walk(program.global_block()) if kind in (None, ir.kind(op))]


def kernels_of(program):
    """Each Paddle op's kernel, and the dtype by which that is chosen."""
    found = set()
    for op in ops_of(program):
        name = ir.kind(op).rstrip("_").replace("assign_out", "assign")
        if not op.name().startswith("pd_op.") or name in ("if", "data", "full_int_array", "assert"):
            continue
        by_result = name in ("full", "full_like", "arange", "where", "empty", "uniform", "gaussian")
        by_result |= name == "dropout_grad"  # its first operand is the mask
        value = op.result(0) if by_result or not op.num_operands() else op.operand_source(0)
        if ir.producer(value) == "combine":
            value = value.get_defining_op().operand_source(0)
        found.add((name, str(value.dtype).removeprefix("paddle.")))
    return found
