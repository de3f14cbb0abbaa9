"""The simulated GPU as one more of plsc's devices: what plsc/device/cuda.py is to a real GPU."""

import contextlib
import ctypes
import os
from typing import NamedTuple

import paddle
from paddle.base import core

from plsc.device.gpu import Gpu
from plsc.kernels import build, operators
from tests.gpu.stand_in.building import COMPILE, HERE
from tests.launching import ROOT

PLUGIN = f"{os.environ['CUSTOM_DEVICE_ROOT']}/libstandin.so"
EMULATOR = ROOT / "tests/gpu/emulator"
# A call before each load and store, which cuda/cuda_runtime.h defines.
WATCHED = ["-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0"]
WATCHED += ["--param=asan-stack=0", "--param=asan-globals=0"]


class Entry(NamedTuple):
    kind: str  # kernel, collective, upload, download, copy, wait, or join (a stream waits for another)
    stream: int
    name: str


class StandIn(Gpu):
    family = "standin"
    backend = "xccl"
    watches_memory = True  # of our kernels. That slows the host's code around them too.

    def __init__(self):
        super().__init__()
        self.flags = {}
        self._card = ctypes.CDLL(PLUGIN)
        self._card.stand_in_take_log.restype = ctypes.c_char_p
        self._card.stand_in_free_bytes.restype = self._card.stand_in_peak_bytes.restype = ctypes.c_size_t

    @staticmethod
    def why_absent():
        return None

    def set_up(self, threads, side_streams):
        major, minor = self.capability()
        self._card.stand_in_offer_kernels(bytes(HERE / "gpu_kernels.txt"), 10 * major + minor)
        core.CommContextManager.create_xccl_comm_context = staticmethod(self._communicator_maker())
        super().set_up(threads, side_streams)

    def _communicator_maker(self):
        """Paddle's Python calls this one with arguments that its C++ no longer takes. NCCL's is in order."""
        create = core.CommContextManager.create_xccl_comm_context

        def create_as_for_nccl(store, ring, rank, size, _family):
            place = core.Place()
            place.set_place(self.place)
            create(store, ring, place, rank, size, "")
            self._card.stand_in_finish_communicator(ring.encode())

        return create_as_for_nccl

    def count(self):
        return len(paddle.device.get_available_custom_device())

    def capability(self):
        return divmod(int(os.environ.get("STAND_IN_CAPABILITY", "80")), 10)

    def set_flags(self, flags):
        self.flags |= flags

    def description(self):
        return "stand-in, compute capability {}.{}".format(*self.capability())

    def compiler_version(self):
        return build.version(COMPILE[:1])

    def free_bytes(self):
        return self._card.stand_in_free_bytes()

    def peak_bytes(self):
        return self._card.stand_in_peak_bytes()

    def toolchain(self):
        """The CUDA kernels' own source, for the emulator's threads."""
        # Each library has its own threads and shared memory, which the loader would otherwise merge.
        link = (
            "g++",
            "-shared",
            f"-Wl,--version-script={HERE / 'cuda/private.map'}",
            "-Wl,--no-as-needed",
            PLUGIN,
        )
        own = (HERE / "cuda", EMULATOR)
        plain = build.Toolchain(
            "gpu",
            (*COMPILE, *(WATCHED if self.watches_memory else ["-O2"]), "-x", "c++"),
            link,
            self.compiler_version(),
            own,
        )
        return operators.with_paddle(plain, "phi", "phi_core", "common")

    @contextlib.contextmanager
    def leaving_out_kernels(self):
        """Inside, large tensors get memory and no values, so a step takes only the host's time."""
        self._card.stand_in_leave_out_kernels(True)
        try:
            yield
        finally:
            self._card.stand_in_leave_out_kernels(False)

    def stop_log(self):
        self._card.stand_in_stop_log()

    def take_log(self):
        """What the card has done since the last call."""
        lines = [line.split(" ", 2) for line in self._card.stand_in_take_log().decode().splitlines()]
        return [Entry(kind, int(stream), name) for kind, stream, name in lines]
