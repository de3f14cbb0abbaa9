"""The backbone's image ops replaced by native ones, as `plsc.backbones.native` describes."""

from collections.abc import Iterator

from passes.report import Report
from plsc.backbones.native import native_backbone_pass
from plsc.kernels.build import KernelsUnavailable
from plsc.step.passes.draft import Draft


def use_native_layers(draft: Draft) -> Iterator[Report]:
    if draft.plan.native_backbone:
        try:
            yield native_backbone_pass(draft.program, draft.fetchable)
        except KernelsUnavailable as error:
            draft.plan = draft.plan.without_native_backbone(str(error))
