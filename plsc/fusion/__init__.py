"""Replaces a network's built-in ops with native operators, on either device, before it is differentiated.

Each operator brings its backward operator as its gradient. Ops that the kernels do not cover stay as they
are, and the report says why. A replaced value can still be fetched. The values inside a fused operator are
gone, so several layers are joined only where the caller has said which values it will fetch.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from passes import ir, patches
from passes.ir import Program, Value
from passes.report import Census, Report
from plsc.device import Device
from plsc.fusion import attention, convolutions, images, tokens
from plsc.fusion.matching import Finder, Fusion, Graph, Left, Replaced

_FINDERS: dict[str, Finder] = {
    "convolution": convolutions.find,
    "batch_norm": images.find,
    "attention": attention.find,
    "tokens": tokens.find,
}


def useful_families(program: Program, here: Device, fetchable: Sequence[Value] | None) -> set[str]:
    """Those of the device's families that would replace something."""
    graph = Graph(program, here, fetchable)
    return {
        family
        for family in here.families & _FINDERS.keys()
        if any(isinstance(found, Fusion) for found in _FINDERS[family](graph))
    }


def fuse(
    program: Program, here: Device, families: Collection[str], fetchable: Sequence[Value] | None
) -> Iterator[Report]:
    """Rewrite the program in place with those families, which are loaded when they are first needed."""
    for family in _in_order(families):
        census = Census(program)
        replaced: Replaced = []
        left: Counter[Left] = Counter()
        for found in _FINDERS[family](Graph(program, here, fetchable)):
            if isinstance(found, Left):
                left[found] += 1
            else:
                here.load_kernels(family)
                replaced += _replace(found)
        patches.keep_fetchable(program, replaced)
        if replaced or left:
            yield census.report(f"native_{family}_pass", "backbone", _note(left))


def explain(
    program: Program, here: Device, families: Collection[str], fetchable: Sequence[Value] | None
) -> Iterator[Report]:
    """Why these families, which replace nothing, leave the layers that are of their kind."""
    for family in _in_order(families):
        found = _FINDERS[family](Graph(program, here, fetchable))
        if left := Counter(each for each in found if isinstance(each, Left)):
            yield Report(f"native_{family}_pass", "backbone", note=_note(left))


def _in_order(families: Collection[str]) -> list[str]:
    return [family for family in _FINDERS if family in families]


def _note(left: Counter[Left]) -> str:
    return "; ".join(
        f"left {count} {each.what} in built-in ops, as {each.why}" for each, count in left.items()
    )


def _replace(fusion: Fusion) -> Replaced:
    with ir.inserting_before(fusion.place):
        replaced = fusion.write()
    for old, new in replaced:
        new.set_type(old.type())
        new.stop_gradient = old.stop_gradient
        old.replace_all_uses_with(new)
    kept = {old.hash() for old, _ in replaced}
    gone = [op.result(0) for op in fusion.ops if op.result(0).hash() not in kept]
    ir.erase(fusion.ops)
    return [*replaced, *zip(gone, gone, strict=True)]
