"""Whether a head fits in memory, known before anything is allocated."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from plsc import device
from plsc.distributed import job
from plsc.errors import UserError
from plsc.head.options import HeadOptions


@dataclass(frozen=True)
class Footprint:
    """What one rank's head needs. The backbone comes on top."""

    options: HeadOptions
    shards: int
    batch: int  # that this rank's softmax sees
    state_tables: int  # beside the centres: momentum, or Adam's two moments
    native: bool
    can_fuse: bool  # no clipping, accumulation or Adam
    runs: int  # accumulated into one update

    def bytes(self) -> int:
        options = self.options
        classes = math.ceil(options.num_classes / self.shards)
        table, sample = 4 * classes * options.width, min(max(options.quota(classes), self.batch), classes)
        rows, cosines = 4 * sample * options.width, 4 * sample * options.sub_centers * self.batch
        by_rows = options.center_update in ("lazy", "sampled")
        state = self.state_tables if by_rows else max(self.state_tables, 1)
        total = (
            table * (1 + state) // (2 if options.center_dtype == "bfloat16" else 1)
            + 4 * classes
            + 16 * sample
        )
        total += min(cosines, device.current().cosine_cache_bytes) if self.native else 5 * cosines
        if not (self.native and self.can_fuse and by_rows):
            total += rows * (6 if self.runs == 1 else 4 + 4 * self.runs)
        return total + (table if options.center_update == "dense" else 0)

    def savings(self) -> Iterator[tuple[str, "Footprint"]]:
        """Changes that need less, each on top of those before it, the harmless ones first."""
        smaller = self
        if self.options.center_update in ("dense", "sparse_momentum"):
            update = "sampled" if self.state_tables > 1 else "lazy"
            smaller = replace(smaller, options=replace(smaller.options, center_update=update))
            yield f"center_update: {update}", smaller
        if not self.native:
            smaller = replace(smaller, native=True)
            yield "kernels: native", smaller
        if self.options.center_dtype == "float32":
            smaller = replace(smaller, options=replace(smaller.options, center_dtype="bfloat16"))
            yield "center_dtype: bfloat16", smaller
        if self.state_tables == 1:
            yield "center_momentum: 0", replace(smaller, state_tables=0)


def check_fits(footprint: Footprint) -> None:
    """Call on every rank; they refuse together."""
    room = min(job.all_gather_json(device.current().free_bytes()))
    if footprint.bytes() <= room:
        return
    changes, smallest = [], footprint
    for change, smallest in footprint.savings():
        changes.append(change)
        if smallest.bytes() <= room:
            break
    remedy = f"it would fit with {' and '.join(changes)} ({_gib(smallest.bytes())})"
    if smallest.bytes() > room:
        devices = device.current().holders
        remedy = (
            (f"with {' and '.join(changes)} it still needs {_gib(smallest.bytes())}; " if changes else "")
            + f"use {math.ceil(smallest.bytes() / room)} times the {devices}, "
            + "or lower embedding_size or num_classes"
        )
    raise UserError(
        f"{footprint.options.num_classes:,} classes need about {_gib(footprint.bytes())} "
        f"of memory on each rank, which has {_gib(room)}: {remedy}"
    )


def _gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
