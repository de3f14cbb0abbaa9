"""From the gradients on: the overflow check, accumulation, clipping and the update, in built-in ops."""

from dataclasses import dataclass
from typing import Any

import paddle

from passes import ir
from passes.ir import Value
from plsc import device
from plsc.distributed import collectives, hashing
from plsc.step import buckets, gradients, update
from plsc.step.accumulation import Accumulation
from plsc.step.loss_scaling import adjust_scale, create_scale
from plsc.step.passes.draft import Draft
from plsc.step.request import Request
from plsc.step.snapshot import Snapshot, current
from plsc.step.variables import SCRATCH, create_scratch


@dataclass(frozen=True)
class Told:
    """What a run tells its caller."""

    loss: Value
    skipped: Value
    loss_scale: Value
    tallies: Value | None


def _written_state(program: ir.Program) -> list[Value]:
    return [each for each in ir.written_variables(program) if not each.name.startswith(SCRATCH)]


class Ending:
    """Make it before the backward pass, which needs its loss scale."""

    def __init__(self, draft: Draft, request: Request, weight: Value | None) -> None:
        """`weight` is the total weight of this run's examples, if accumulated runs may differ in it."""
        self._draft = draft
        self._request = request
        self._weight = weight
        self._natively = draft.plan.has_native_update
        restored = [each for each in _written_state(draft.program) if not hashing.is_counter(each)]
        draft.snapshot = Snapshot(draft.program, restored, self._natively)
        self._scale = create_scale(request.loss_scaling)
        self.scale_used = paddle.assign(self._scale)

    def write(self, optimizer: Any, loss: Value) -> Told:
        draft = self._draft
        request = self._request
        found = self._draft.gradients
        watched = self._watched(loss)
        window = None
        if request.accumulate_steps > 1:
            window = Accumulation(request.accumulate_steps, self._weight)
            window.add_dense(found)
        else:
            gradients.densify(found)
        flag = gradients.unscale(found, watched, self.scale_used)
        if window:
            window.add_rows(found, draft.heads, self._merged_natively())
            draft.merged_rows = window.merged
            flag = window.add(flag, [1])
        sums = collectives.all_sum(flag if request.tally is None else paddle.concat([flag, request.tally]))
        overflow = sums[:1] > 0
        told = Told(loss, overflow, self.scale_used, None if request.tally is None else sums[1:])
        if not window:
            self._clip(optimizer)
        adjust_scale(request.loss_scaling, self._scale, overflow, window.is_last if window else None)
        draft.skipped = overflow
        if request.halt_at is not None and self._natively:
            draft.skipped = overflow | self._halt(sums[1 + request.halt_at : 2 + request.halt_at])

        draft.is_last = paddle.assign(window.is_last_on_the_host) if window else None
        draft.applies = ~draft.skipped
        if window:  # once for the whole window
            buckets.sum_over_ranks(found)
            self._clip(optimizer)
        gradients.densify(found)
        pairs = buckets.split(found)
        update.append_update(draft.program, optimizer, pairs, draft.heads, request.decoupled_decay)
        return told

    def _merged_natively(self) -> set[str]:
        heads = zip(self._draft.heads, self._draft.plan.heads, strict=True)
        return {
            head.table_name for head, plan in heads if plan.native_rows and device.current().kind == "GPU"
        }

    def _halt(self, asked: Value) -> Value:
        """Whether an earlier run was asked to halt. If so, this one puts the counters and loss scale back."""
        program = self._draft.program
        restored = {each.hash() for each in self._draft.snapshot.variables}
        others = [each for each in _written_state(program) if each.hash() not in restored]
        counters = Snapshot(program, others, True)
        count = create_scratch([1], "float32")
        halted = count > 0
        ir.ops.add_(count, asked)
        counters.restore_if(halted)
        return halted

    def _watched(self, loss: Value) -> list[Value]:
        """Copies of the loss and of the statistics that the forward pass changed. They must be finite too."""
        remembered = [variable for head in self._draft.heads for variable in head.margin.state]
        statistics = current(ir.running_statistics(self._draft.program) + remembered, self._natively)
        return [ir.cast(value, paddle.float32) for value in (paddle.assign(loss), *statistics)]

    def _clip(self, optimizer: Any) -> None:
        found = self._draft.gradients
        if limit := self._request.backbone_grad_clip:
            of_backbone = [each for each in found if each.parameters[0].name not in self._draft.tables]
            gradients.clip_by_global_norm(of_backbone, limit)
        if limit := self._request.grad_norm_clip or update.global_norm_limit(optimizer):
            gradients.densify(found)
            gradients.clip_by_global_norm(found, limit)
