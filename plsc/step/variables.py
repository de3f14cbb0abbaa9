"""The persistent variables that a step adds to a program."""

from collections.abc import Sequence
from typing import Any

import paddle

from passes import ir
from passes.ir import Program, Value
from passes.lazy.owner import SHARD
from plsc.distributed import collectives, job

SCRATCH = "scratch@"


def create_state(name: str, shape: Sequence[int], value: float, dtype: Any) -> Value:
    main = paddle.static.default_main_program()
    startup = paddle.static.default_startup_program()
    with ir.appending_to(startup):
        initial = paddle.full(list(shape), value, dtype)
    return ir.create_variable(main, startup, paddle.utils.unique_name.generate(name), initial)


def create_scratch(shape: Sequence[int], dtype: Any) -> Value:
    """A variable of zeros that means nothing between two updates, so that no checkpoint needs it."""
    return create_state(SCRATCH, shape, 0, dtype)


def host_integer(number: int) -> Value:
    return ir.ops.full([1], number, paddle.int64, paddle.CPUPlace())


def create_host_counter() -> Value:
    """Scratch in the host's memory, which a branch can read without waiting for the device."""
    main = paddle.static.default_main_program()
    startup = paddle.static.default_startup_program()
    with ir.appending_to(startup):
        zero = host_integer(0)
    return ir.create_variable(
        main, startup, paddle.utils.unique_name.generate(SCRATCH), zero, paddle.CPUPlace()
    )


def state_names(program: Program, others: set[str]) -> list[str]:
    """What a resumed run needs beside the parameters and `others`. The learning rate is a setting."""
    parameters = {parameter.name for parameter in program.global_block().all_parameters()}
    names = set(ir.variables(program)) - parameters - others
    return sorted(name for name in names if not name.startswith((SCRATCH, "learning_rate")))


def record_rank_of_shards(program: Program) -> None:
    """Store the rank as a parameter, which every saver writes. Loading another rank's shards then fails."""
    if job.world_size() > 1 and any(each.is_distributed for each in program.global_block().all_parameters()):
        ir.create_parameter(SHARD, [1], lambda *_: paddle.full([1], job.rank()), "float32", trainable=False)


def broadcast_start_values(program: Program, startup: Program, skip: set[str]) -> None:
    """Make every rank start from rank 0's parameters, but for those of which each holds its own shard."""
    if job.world_size() == 1:
        return
    parameters = program.global_block().all_parameters()
    shared = {parameter.name for parameter in parameters if not parameter.is_distributed} - skip
    for op in startup.global_block().ops:
        if op.name() != "builtin.set_parameter" or op.attrs()["parameter_name"] not in shared:
            continue
        own = op.operand_source(0)
        later_uses = [
            slot for user in ir.users(own) for slot in user.operands() if slot.source().is_same(own)
        ]
        with ir.inserting_before(op):
            first = collectives.broadcast(own)
        own.persistable = False
        first.persistable = True
        order = ir.positions(startup) if len(later_uses) > 1 else None
        for slot in later_uses:  # such as the copy into a master weight
            if order is None or order[slot.owner().id()] >= order[op.id()]:
                slot.set_source(first)
