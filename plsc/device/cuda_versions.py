"""Which of Paddle's builds and which nvcc a card needs. docs/guides/gpu.md shows the same table."""

from collections.abc import Sequence
from typing import NamedTuple

from plsc.kernels.build import KernelsUnavailable

Version = tuple[int, int]


class Needs(NamedTuple):
    cards: str
    capabilities: tuple[int, ...]  # their major numbers
    wheels: str  # the name of Paddle's index
    least_nvcc: Version

    @property
    def install(self) -> str:
        index = f"https://www.paddlepaddle.org.cn/packages/stable/{self.wheels}/"
        return f"pip install '.[gpu]' --extra-index-url {index}"


NEEDS = (
    Needs("V100, T4, A100, L4, RTX 20 to 40, H100, H200", (7, 8, 9), "cu126", (12, 0)),
    Needs("B200, RTX 50 (Blackwell)", (10, 12), "cu129", (12, 8)),
)


def needs_of(capability: Version) -> Needs:
    """A card that is not listed is treated as the oldest or the newest that is."""
    return next((needs for needs in NEEDS if capability[0] <= max(needs.capabilities)), NEEDS[-1])


def why_wrong_build(capability: Version, built_for: Sequence[int]) -> str | None:
    """`built_for` holds numbers such as 80. A card runs those of its generation, up to its own."""
    major, minor = capability
    if not built_for or any(10 * major <= int(number) <= 10 * major + minor for number in built_for):
        return None
    return (
        f"this Paddle build has no code for a GPU of compute capability {major}.{minor}: "
        f"pip uninstall paddlepaddle-gpu; {needs_of(capability).install}"
    )


def require_fitting_nvcc(capability: Version, nvcc: Version, driver: Version) -> None:
    """`driver` is the newest CUDA that the driver supports, as nvidia-smi shows it."""
    if nvcc[0] > driver[0]:
        reason = f"nvcc {_dotted(nvcc)} is too new for this driver, which supports CUDA {_dotted(driver)}"
        raise KernelsUnavailable(reason, f"update the driver, or point CUDA_HOME at CUDA {driver[0]}")
    if capability < (7, 5) and nvcc[0] >= 13:
        reason = f"nvcc {_dotted(nvcc)} is too new for compute capability {_dotted(capability)}"
        raise KernelsUnavailable(reason, "point CUDA_HOME at CUDA 12")
    least = needs_of(capability).least_nvcc
    if nvcc < least:
        reason = f"nvcc {_dotted(nvcc)} is too old for compute capability {_dotted(capability)}"
        raise KernelsUnavailable(reason, f"point CUDA_HOME at CUDA {_dotted(least)} or later")


def _dotted(version: Version) -> str:
    return "{}.{}".format(*version)
