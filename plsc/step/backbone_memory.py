"""Whether the backbone can fit in memory. The plan answers for the head."""

import math
from collections.abc import Container
from dataclasses import dataclass
from itertools import takewhile

from passes import ir
from passes.ir import Program
from passes.optimizers import Optimizer
from plsc import device
from plsc.step.plan import TooLarge, memory

# The gradient of each needs its input, which is therefore kept through the forward pass.
_KEEP_THEIR_INPUT = ("conv2d", "depthwise_conv2d", "batch_norm_", "layer_norm", "matmul")


@dataclass(frozen=True)
class BackboneMemory:
    parameters: int
    weight_bytes: int  # with gradients and optimizer state
    activation_bytes: int  # at the least

    @classmethod
    def of(cls, program: Program, optimizer: Optimizer, tables: Container[str] = ()) -> "BackboneMemory":
        """`program` holds the forward pass. The heads' `tables`, and the ops behind them, are left out."""
        block = program.global_block()
        copies = 2 + len(optimizer.used_state())
        own = [each for each in block.all_parameters() if each.name not in tables]
        of_heads = {
            op.id() for each in block.all_parameters() if each.name in tables for op in ir.users(each)
        }
        ops = takewhile(lambda op: op.id() not in of_heads, block.ops)
        trained = [op for op in ops if ir.kind(op) in _KEEP_THEIR_INPUT and not op.result(0).stop_gradient]
        kept = {}
        for op in trained:
            value = op.operand_source(0)
            is_halved = device.current().planned_half and ir.kind(op) != "layer_norm"
            if -1 not in value.shape and not value.persistable:
                kept[value.hash()] = ir.size_in_bytes(value) // (2 if is_halved else 1)
        return cls(
            parameters=sum(math.prod(each.shape) for each in own),
            weight_bytes=sum(ir.size_in_bytes(each) * (1 if each.stop_gradient else copies) for each in own),
            activation_bytes=sum(kept.values()),
        )

    @property
    def total(self) -> int:
        return self.weight_bytes + self.activation_bytes

    def require(self, free_bytes: int) -> None:
        if self.total > free_bytes:
            remedy = "lower batch_size" if self.weight_bytes < free_bytes else "choose a smaller backbone"
            raise TooLarge(f"{self}, and a rank has {memory(free_bytes)}: {remedy}")

    def __str__(self) -> str:
        return (
            f"the backbone's {self.parameters:,} parameters take {memory(self.weight_bytes)} of memory with "
            "their gradients and optimizer state, and a batch's activations at least "
            f"{memory(self.activation_bytes)}"
        )
