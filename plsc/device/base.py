"""What the rest of the project may ask of a device."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from passes.ir import Operation, Program, Value
from plsc.kernels import build, operators
from plsc.kernels.build import Toolchain

_loaded: dict[tuple[str, str], Path] = {}  # each library, by its family and the kind of device


class Device(ABC):
    kind: str  # "CPU" or "GPU", for messages
    holders: str  # what a user adds to get more of its memory
    place: Any
    backend: str  # Paddle's name for the library through which the ranks talk
    compiler: str  # what a user installs to get the native kernels
    # Cosines that the native head keeps between its two sweeps. What does not fit is computed again.
    cosine_cache_bytes: int
    workspace_bytes = 0  # what its libraries may take beside the model
    # The layouts in which a backbone is worth building. The first is the fallback.
    layouts: tuple[str, ...] = ("NCHW",)
    # The types that mixed precision can use.
    half_types: tuple[str, ...] = ()
    # Paddle cannot build half precision for a GPU that is only planned. Its float32 stands for this type.
    planned_half: str | None = None
    # Whether every op costs the host a launch, so that many small ones are worth joining.
    pays_for_launches = False
    # A backbone embeds a larger batch in parts of about this many input values, if that is faster.
    values_to_embed_at_once: int | None = None
    # Whether a program can raise on a bad value. On a GPU, that would wait for the device in every step.
    checks_values = True
    # Whether Paddle's batch norm and layer norm are only right if they also give their input's gradient.
    norms_need_input_gradient = False
    # Whether Paddle's batch norm puts the biased variance into its running statistics.
    keeps_biased_variance = False
    # Whether exchanges and sampling go on streams beside the main one.
    side_streams = False
    # Whether a family of kernels must first agree with the built-in ops on this very hardware.
    needs_trial = False
    # Whether the native head can take the setting bfloat16_products.
    has_bfloat16_products = False
    has_reduce_scatter = False

    @abstractmethod
    def set_up(self, threads: int | None, side_streams: bool) -> None:
        """Make this Paddle's device, and set the process's flags for it."""

    @abstractmethod
    def connect(self) -> None:
        """Give ring 0 of static programs its communicator, once the ranks have met."""

    @abstractmethod
    def description(self) -> str:
        """The hardware and its libraries, for a bug report."""

    @abstractmethod
    def compiler_version(self) -> str:
        """The version of the kernels' compiler. Raises `KernelsUnavailable` if there is none."""

    @abstractmethod
    def free_bytes(self) -> int:
        """This rank's share of the memory that is free now."""

    @abstractmethod
    def peak_bytes(self) -> int:
        """The most memory that this process has held on the device."""

    @abstractmethod
    def toolchain(self) -> Toolchain:
        """How the kernels are built for it. Raises `KernelsUnavailable` if they cannot be."""

    @property
    def families(self) -> frozenset[str]:
        """The families that this device has kernels for."""
        return build.families(self.kind.lower())

    def build_kernels(self, family: str) -> None:
        """Compile a family, which is the slow part of `load_kernels`. Threads may each build one."""
        if (family, self.kind) not in _loaded:
            build.library(family, self.toolchain())

    def load_kernels(self, family: str) -> str:
        """Build and register a family's operators. Returns a name that tells builds apart."""
        if (family, self.kind) not in _loaded:
            library = build.library(family, self.toolchain())
            operators.register(library)
            _loaded[family, self.kind] = library
        return _loaded[family, self.kind].stem

    def kernel_library(self, family: str) -> ctypes.CDLL:
        """A loaded family's plain C functions."""
        return ctypes.CDLL(str(_loaded[family, self.kind]))

    def call(self, name: str, **arguments: Any) -> list[Value]:
        """Append a loaded operator to the program. An optional input may be left out."""
        return operators.call(self.kind.lower(), name, arguments)

    @abstractmethod
    def prepare_for_training(self, program: Program) -> None:
        """Make the process-wide changes that pay off only in training. `program` holds the forward pass."""

    def prepare_thread(self) -> None:  # noqa: B027
        """Give the calling thread those settings of `set_up` that each thread has for itself."""

    @abstractmethod
    def release_memory(self) -> None:
        """Give back to the system what has been freed, and is kept for reuse."""

    def count(self) -> int:
        """How many ranks this host has devices for."""
        return 1

    def true_float32(self) -> AbstractContextManager[None]:
        """Inside, float32 products keep all their bits, so that a check sees small faults."""
        return nullcontext()

    def upload(self, value: Value) -> Value:
        """A value on the host, such as a shape or a feed, copied to the device without a wait."""
        return value

    def download(self, value: Value) -> Value:
        """`value` on the host. Ops that read only such values run there."""
        return value

    def move_aside(self, ops: Sequence[Operation]) -> None:  # noqa: B027
        """Run these ops beside the others, as early as their inputs allow."""

    def configure_predictor(self, config: Any) -> None:  # noqa: B027
        """Point a `paddle.inference.Config` at this device."""
