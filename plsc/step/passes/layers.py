"""The rewrites of `plsc.fusion`, as passes of the trainer."""

from collections.abc import Iterator

from passes.report import Census, Report
from plsc import device, fusion
from plsc.fusion import shortcuts, variance
from plsc.step.passes.draft import Draft
from plsc.step.plan import backbone_families


def use_native_layers(draft: Draft) -> Iterator[Report]:
    here = device.current()
    plan = draft.plan
    yield from fusion.fuse(draft.program, here, plan.native, draft.fetchable)
    wanted = here.families & backbone_families([head.options for head in draft.heads])
    yield from fusion.explain(draft.program, here, wanted - plan.machine.families, draft.fetchable)


def add_shortcut_gradients(draft: Draft) -> Iterator[Report]:
    if "batch_norm" in draft.plan.native:
        census = Census(draft.program)
        shortcuts.add_shortcut_gradients(draft.program, [each.value for each in draft.gradients])
        yield from census.report_if_changed("shortcut_gradient_pass", "backbone")


def unbias_running_variances(draft: Draft) -> Iterator[Report]:
    if device.current().keeps_biased_variance:
        census = Census(draft.program)
        variance.unbias_running_variances(draft.program)
        yield from census.report_if_changed("unbiased_variance_pass", "backbone")
