"""Which route a step takes, and why. Everything here is a pure function of plain values."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from passes.optimizers import Optimizer
from passes.optimizers.momentum import Momentum
from passes.rewrites import sparse_momentum
from plsc.errors import UserError
from plsc.head.options import HeadOptions

_PARTS = ("initial values", "sampler", "softmax", "row update")
_CHUNK_CLASSES = 1 << 15
_CHUNK_LOGITS = 1 << 25
_COPIES_OF_THE_FEATURES = 20  # and of their gradient, as measured on the simulated GPU
_MOST_TIMES = 1024  # Advice never asks for more than this many times the ranks.


class TooLarge(UserError):
    """The model does not fit in the memory of the ranks at hand."""


@dataclass(frozen=True)
class Machine:
    holders: str = "hosts"  # what a user adds to get more memory
    ranks: int = 1
    free_bytes: int = 2**62  # of the rank that has least
    cosine_cache_bytes: int = 0
    half_types: tuple[str, ...] = ()
    has_bfloat16_products: bool = False
    families: frozenset[str] = frozenset()  # of kernels that it has, and that the step has a use for
    obstacles: Mapping[str, str] = field(default_factory=dict)  # why a family cannot be used


@dataclass(frozen=True)
class Optimizing:
    optimizer: Optimizer
    clips_centers: str | None = None  # the setting or class that does
    runs: int = 1  # accumulated into one update

    @property
    def has_velocity(self) -> bool:
        return isinstance(self.optimizer, Momentum) and not self.optimizer.is_sgd

    def state_tables(self, options: HeadOptions, update: str) -> int:
        if not self.has_velocity:
            return len(self.optimizer.used_state())
        if options.center_momentum is None:
            has_momentum = bool(self.optimizer.used_state())
        else:
            has_momentum = options.center_momentum != 0
        # With momentum 0, only the lazy and the sampled update drop the velocity.
        return 1 if has_momentum or update not in ("lazy", "sampled") else 0


@dataclass(frozen=True)
class Head:
    options: HeadOptions
    batch: int  # of one rank
    features: str = "float32"
    obstacle_to_rows: str | None = None  # something in the program that needs the whole table
    is_read: bool = False  # by ops that are not the head's


@dataclass(frozen=True)
class Fallback:
    reason: str
    warns: bool = True  # False where the settings plainly ask for it


@dataclass(frozen=True)
class HeadPlan:
    options: HeadOptions
    update: str
    native: frozenset[str]  # of _PARTS
    products: str  # the dtype of the matrix products
    bytes: int  # on each rank
    fallbacks: tuple[Fallback, ...]
    native_rows: bool = False  # Native operators read and write the table, fused or not.

    def __str__(self) -> str:
        forms = ", ".join(
            f"{'native' if part in self.native else 'built-in'} {part}" for part in ("sampler", "softmax")
        )
        update = f"{'fused' if 'row update' in self.native else 'separate'} {self.update} update"
        centres = f"{self.options.center_dtype} centres"
        return f"{forms} in {self.products}, {update} of {centres}; {memory(self.bytes)}"


@dataclass(frozen=True)
class Plan:
    asked: tuple[Head, ...]
    heads: tuple[HeadPlan, ...]
    machine: Machine
    optimizing: Optimizing
    native: frozenset[str]  # the backbone's families of kernels
    backbone_fallbacks: tuple[Fallback, ...]
    waits_for: str | None = None  # a built-in op that keeps a GPU from skipping a step by itself

    def without_rows(self, number: int, obstacle: str) -> "Plan":
        """The plan again, now that a head's update has turned out to need the whole table."""
        asked = [
            replace(head, obstacle_to_rows=obstacle) if at == number else head
            for at, head in enumerate(self.asked)
        ]
        return make_plan(asked, self.optimizing, self.machine)

    def most_classes(self) -> int:
        """The most classes that the first head could have in this memory, with everything else as it is."""
        head, *others = self.heads

        def needed(classes: int) -> int:
            larger = replace(head, options=head.options.model_copy(update={"num_classes": classes}))
            return _bytes(larger, self.asked[0].batch, self.optimizing, self.machine)

        room = self.machine.free_bytes - sum(each.bytes for each in others)
        return bisect_right(range(1, 2**31), room, key=needed)

    @property
    def has_native_update(self) -> bool:
        return "update" in self.native

    @property
    def fallbacks(self) -> list[Fallback]:
        return [*self.backbone_fallbacks, *(each for head in self.heads for each in head.fallbacks)]

    def __str__(self) -> str:
        backbone = f"native kernels ({', '.join(sorted(self.native))})" if self.native else "built-in ops"
        lines = [f"backbone: {backbone}", *(f"  {fallback.reason}" for fallback in self.backbone_fallbacks)]
        for head in self.heads:
            lines += [f"head: {head} per rank, of {memory(self.machine.free_bytes)} free"]
            lines += [f"  {fallback.reason}" for fallback in head.fallbacks]
        if self.waits_for:
            lines += [f"the host waits for the GPU in every step, because the update has {self.waits_for}"]
        return "\n".join(lines)


def make_plan(heads: Sequence[Head], optimizing: Optimizing, machine: Machine) -> Plan:
    """Raises `UserError` for what was asked for and cannot be had, or cannot fit in memory."""
    plans = tuple(_plan_head(head, optimizing, machine) for head in heads)
    for head, plan in zip(heads, plans, strict=True):
        others = sum(each.bytes for each in plans) - plan.bytes
        _require_room(head, plan, optimizing, machine, max(machine.free_bytes - others, 1))
    wanted = machine.families & backbone_families([head.options for head in heads])
    insists = any(head.options.insists_on_kernels for head in heads)
    fallbacks = tuple(_backbone_fallbacks(wanted, machine, insists))
    return Plan(tuple(heads), plans, machine, optimizing, wanted - frozenset(machine.obstacles), fallbacks)


def backbone_families(heads: Sequence[HeadOptions]) -> frozenset[str]:
    """The backbone's families of kernels that every head's `kernels` allows."""
    if not heads:
        return frozenset()
    return frozenset.intersection(*(head.families for head in heads)) - {"head"}


def _backbone_fallbacks(wanted: frozenset[str], machine: Machine, insists: bool) -> Iterator[Fallback]:
    by_obstacle: dict[str, list[str]] = {}
    for family in sorted(wanted & machine.obstacles.keys()):
        by_obstacle.setdefault(machine.obstacles[family], []).append(family)
    for obstacle, families in by_obstacle.items():
        names = " and ".join(families)
        # A GPU's fused attention is Paddle's op, which not every build of Paddle has.
        if insists and families != ["attention"]:
            raise UserError(f"the native {names} that `kernels` asks for {obstacle}, or use kernels: auto")
        reason = f"the backbone uses slower built-in ops, because the native {names} {obstacle}"
        yield Fallback(reason, warns=obstacle != machine.obstacles.get("head"))


def _plan_head(head: Head, optimizing: Optimizing, machine: Machine) -> HeadPlan:
    options = head.options
    fallbacks = []
    update = options.center_update
    not_by_rows = head.obstacle_to_rows
    if update == "sparse_momentum" and not isinstance(optimizing.optimizer, Momentum):
        not_by_rows = "center_update: sparse_momentum is for momentum, and lazy takes every optimizer"
    elif update == "lazy" and (reason := optimizing.optimizer.why_not_lazy()):
        not_by_rows = f"unsampled rows cannot be caught up: {reason}"
    if not_by_rows and update != "dense":
        if update == "sampled" or options.center_dtype != "float32":
            setting = "center_update: sampled" if update == "sampled" else "center_dtype: bfloat16"
            raise UserError(f"{setting} needs an update by rows, but {not_by_rows}")
        # "lazy" and "sparse_momentum" promise the dense update's numbers, which is all that is left.
        update = "dense"
        reason = f"every step will update all centres, as center_update: dense does, because {not_by_rows}"
        fallbacks.append(Fallback(reason))

    native = set(_PARTS) if "head" in options.families else set()
    for parts, fallback in _hindrances(head, update, optimizing, machine):
        if native & parts:
            native -= parts
            fallbacks.append(fallback)

    shards = machine.ranks if options.model_parallel else 1
    quota = options.quota(options.num_classes // shards)
    if options.is_corrected and quota <= head.batch * machine.ranks / shards:
        reason = f"a batch's positives can fill the quota of {quota}, and leave no negatives to correct"
        if options.sampling_correction:
            raise UserError(f"{reason}; raise sample_ratio")
        fallbacks.append(Fallback(f"{reason}; raise sample_ratio"))

    products = _products(head, "softmax" in native, machine)
    native_rows = "softmax" in native and not any(_against_native_rows(head, update, optimizing))
    if update == "sparse_momentum" and not native_rows and optimizing.has_velocity:
        fallbacks.append(Fallback(f"{sparse_momentum.SLOWER}; center_update: lazy gives the same results"))
    plan = HeadPlan(options, update, frozenset(native), products, 0, tuple(fallbacks), native_rows)
    return replace(plan, bytes=_bytes(plan, head.batch, optimizing, machine))


def _products(head: Head, is_native: bool, machine: Machine) -> str:
    if head.options.bfloat16_products:
        if not machine.has_bfloat16_products:
            raise UserError(
                "bfloat16_products needs a CPU with AVX-512 BF16 on every rank. "
                "On a GPU, the products follow the backbone's mixed precision"
            )
        if not is_native:
            raise UserError("bfloat16_products needs the native head: use kernels: native")
        return "bfloat16"
    if not is_native or head.features == "float32":
        return head.features
    # Cosines fit float16. Unbounded logits need bfloat16, and stay float32 on a card without it.
    half = "float16" if head.options.normalize else "bfloat16"
    return half if half in machine.half_types else "float32"


def _hindrances(
    head: Head, update: str, optimizing: Optimizing, machine: Machine
) -> Iterator[tuple[set[str], Fallback]]:
    """Native parts that cannot be used, each with the reason."""
    options = head.options
    fused = {"row update"}
    if "head" in options.families and (obstacle := machine.obstacles.get("head")):
        if options.insists_on_kernels:
            raise UserError(f"kernels: {options.kernels} {obstacle}, or use kernels: graph")
        reason = f"using Paddle's built-in ops, which are slower, because the native head {obstacle}"
        yield set(_PARTS), Fallback(reason)
    if options.sampler:
        yield {"sampler"}, Fallback("the sampler is your own", warns=False)
    causes = list(_against_native_rows(head, update, optimizing))
    if optimizing.runs > 1:
        causes.append("accumulate_steps sums the centres' gradient")
    if not options.model_parallel and machine.ranks > 1:
        causes.append("the ranks sum the gradient of replicated centres")
    for cause in causes:
        yield fused, Fallback(f"the update is not fused: {cause}", warns=False)
    if optimizing.clips_centers:
        reason = (
            f"{optimizing.clips_centers} counts the centres' gradient, so their update is not fused "
            "and the head's step is slower. backbone_grad_clip clips the backbone "
            "alone, as arcface_torch does"
        )
        yield fused, Fallback(reason)


def _against_native_rows(head: Head, update: str, optimizing: Optimizing) -> Iterator[str]:
    """Each reason why native operators cannot read and write the table."""
    if update == "dense":
        yield "center_update: dense has a gradient for every row"
    if update == "sparse_momentum" and not optimizing.has_velocity:
        yield "sparse_momentum is not SGD's op"
    if head.is_read:
        yield "other ops read the centres"
    if reason := optimizing.optimizer.why_not_native():
        yield reason


def _bytes(plan: HeadPlan, batch: int, optimizing: Optimizing, machine: Machine) -> int:
    options = plan.options
    shards = machine.ranks if options.model_parallel else 1
    classes = math.ceil(options.num_classes / shards)
    batch = batch * shards
    table = 4 * classes * options.width
    wanted = max(options.quota(classes), batch)  # Every positive is kept, even beyond the quota.
    sample = min(wanted, classes)
    rows = 4 * sample * options.width
    cosines = 4 * sample * options.sub_centers * batch
    state = optimizing.state_tables(options, plan.update)
    tables = table * (1 + state)
    if options.center_dtype == "bfloat16":
        tables //= 2
    total = tables + 4 * classes + 16 * sample
    is_on_a_gpu = bool(machine.half_types)
    if "softmax" not in plan.native:
        total += 5 * cosines
    elif is_on_a_gpu:
        # kernels/head/cuda/problem.cuh cuts the sample into chunks, whose centres and gradient take a buffer.
        element = 4 if plan.products == "float32" else 2
        chunk = min(sample, _CHUNK_CLASSES, _CHUNK_LOGITS // (batch * options.sub_centers))
        total += min(cosines * element // 4, machine.cosine_cache_bytes) + 2 * element * chunk * options.width
        total += _COPIES_OF_THE_FEATURES * 4 * batch * options.columns
    else:
        total += min(cosines, machine.cosine_cache_bytes)
    if "row update" not in plan.native:
        copies = 2 if plan.native_rows else 4 + 2 * state
        if plan.native_rows and is_on_a_gpu:  # The gradient, and the window that sums it in place.
            copies = 1 if optimizing.runs == 1 else 1 + optimizing.runs
        elif optimizing.runs > 1:
            copies = 2 + copies * optimizing.runs
        total += rows * copies
    if plan.update == "dense":
        total += table
    return total


def _require_room(head: Head, plan: HeadPlan, optimizing: Optimizing, machine: Machine, room: int) -> None:
    if plan.bytes <= room:
        return
    # Changes that need less, each on top of those before it, the harmless ones first.
    savings: dict[str, Any] = {}
    if plan.update != "sampled":
        savings["center_update"] = "lazy"
    savings["kernels"] = "native"
    savings["center_dtype"] = "bfloat16"
    if optimizing.has_velocity:
        savings["center_momentum"] = 0
    changes = list[str]()
    least = plan.bytes
    options = head.options
    for name, value in savings.items():
        changed = options.model_copy(update={name: value})
        able = replace(machine, obstacles={}) if changed.kernels == "native" else machine
        needed = _plan_head(Head(changed, head.batch, head.features), optimizing, able).bytes
        if least > room and needed < least:
            changes.append(f"{name}: {value}")
            least = needed
            options = changed
    remedy = f"it would fit with {' and '.join(changes)} ({memory(least)})"
    if least > room:
        remedy = f"with {' and '.join(changes)} it still needs {memory(least)}; " if changes else ""
        remedy += _with_more_ranks(replace(plan, options=options), head.batch, optimizing, machine, room)
    raise TooLarge(
        f"{options.num_classes:,} classes need about {memory(plan.bytes)} of memory on each rank, "
        f"which has {memory(room)}: {remedy}"
    )


def _with_more_ranks(plan: HeadPlan, batch: int, optimizing: Optimizing, machine: Machine, room: int) -> str:
    for times in range(2, _MOST_TIMES + 1):
        if _bytes(plan, batch, optimizing, replace(machine, ranks=machine.ranks * times)) <= room:
            return f"use {times} times the {machine.holders}, or lower embedding_size or num_classes"
    return "lower batch_size, which leaves the centres more memory, or embedding_size or num_classes"


def memory(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**28 else f"{math.ceil(size / 2**20)} MiB"
