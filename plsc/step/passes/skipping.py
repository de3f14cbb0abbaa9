"""Skipping a step whose loss or gradients are not finite.

    before: update ops
    after:  if applies { update ops }, and running statistics put back on overflow

Paddle's own way is to zero the gradients, after which momentum and decay still move every weight.
"""

from collections.abc import Iterator

import paddle

from passes import ir
from passes.report import Census, Report
from plsc.step.passes.draft import Draft


def skip_on_overflow(draft: Draft) -> Iterator[Report]:
    census = Census(draft.program)
    count = ir.run_the_rest_only_if(draft.applies)
    skipped = paddle.assign(draft.skipped)
    draft.snapshot.restore()
    ir.run_the_rest_only_if(skipped)
    yield census.report("skip_on_overflow_pass", "step", f"{count} ops run only if all is finite")
