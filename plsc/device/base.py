"""What the rest of the project may ask of a device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from passes.ir import Operation, Value


class Device(ABC):
    kind: str  # "CPU" or "GPU", for messages
    holders: str  # what a user adds to get more of its memory
    place: Any
    backend: str  # Paddle's name for the library through which the ranks talk
    compiler: str  # what a user installs to get the native head
    # Cosines that the native head keeps between its two sweeps. What does not fit is computed again.
    cosine_cache_bytes: int
    workspace_bytes = 0  # that its libraries may take beside the model
    # Those in which a backbone is worth building, the fallback first.
    layouts: tuple[str, ...] = ("NCHW",)
    # The types that mixed precision can use.
    half_types: tuple[str, ...] = ()
    # The host queues work and runs ahead, so each op costs a launch and each look at a value costs a wait.
    is_asynchronous = False
    # Whether exchanges and sampling go on streams beside the main one.
    side_streams = False
    # Whether the native head must first agree with the built-in ops on this very hardware.
    needs_trial = False
    has_native_backbone = False
    has_fused_attention = False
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
        """Of the one that builds the native head. Raises `KernelsUnavailable` if there is none."""

    @abstractmethod
    def free_bytes(self) -> int:
        """This rank's share of the memory that is free now."""

    @abstractmethod
    def peak_bytes(self) -> int:
        """The most that this process has held of that memory."""

    @abstractmethod
    def load_head(self) -> str:
        """Build and register the head's native operators. Returns a name that tells builds apart."""

    def prepare_for_training(self) -> None:  # noqa: B027
        """Changes to the whole process that only training is worth."""

    def prepare_thread(self) -> None:  # noqa: B027
        """Give the calling thread those settings of `set_up` that each thread has for itself."""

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
