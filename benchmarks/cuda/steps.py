"""The steps that are timed, each on our kernels, in plain PyTorch and in tuned PyTorch."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.baseline.head import DenseHead, SampledHead, random_centers
from benchmarks.baseline.networks import IResNet
from benchmarks.cuda import heads
from benchmarks.cuda.iresnet import FusedIResNet
from benchmarks.cuda.transformer import Block, through
from tests.kernels.standalone import targets
from tests.kernels.standalone.library import Library
from tests.kernels.standalone.torch_memory import TorchMemory

RANKS = 8
LOSS_SCALE = 128
CLIP = 5

Step = Callable[[], object]
GradientOf = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Faces:
    """An IResNet and its batch."""

    stages: Sequence[int]
    batch: int = 128
    width: int = 64
    side: int = 112


@dataclass(frozen=True)
class Contender:
    name: str  # "ours", "plain" or "tuned"
    device: str  # "cuda", or "cpu" for the emulator

    def head(self, classes: int, dim: int, ratio: float, batch: int, optimizer: str) -> Step:
        step = self._head(classes, dim, ratio, batch, optimizer)
        features = torch.randn(batch, dim, device=self.device)
        return lambda: step(features)

    def iresnet(self, faces: Faces) -> Step:
        net, step = self._iresnet(faces)
        by = torch.randn(faces.batch, net.dim, device=self.device).half()
        return lambda: step(lambda _: by)

    def blocks(self, batch: int, tokens: int, width: int, depth: int, gelu: bool) -> Step:
        net = nn.ModuleList(Block(width, width // 64, gelu) for _ in range(depth)).to(self.device)
        self._compile_each(net)
        library = self._library("tokens") if self.name == "ours" else None
        # With a gradient for the input, the first block is compiled like all others.
        x = torch.randn(batch, tokens, width, device=self.device, requires_grad=True)
        by = torch.randn_like(x, dtype=torch.float16)
        keep = torch.ones(batch, device=self.device)

        def step() -> None:
            net.zero_grad()
            x.grad = None
            through(net, x, keep, library).backward(by)

        return step

    def whole_step(self, faces: Faces, classes: int, ratio: float) -> Step:
        """One rank's work in a job of RANKS, without the exchanges. The others' embeddings are random."""
        net, differentiate = self._iresnet(faces)
        head = self._head(classes, net.dim, ratio, RANKS * faces.batch, "momentum")
        others = torch.randn((RANKS - 1) * faces.batch, net.dim, device=self.device)
        parameters = list(net.parameters())
        update = self._update(parameters)

        def gradient_of(embeddings: Tensor) -> Tensor:
            return (head(torch.cat([embeddings.float(), others]))[: faces.batch] * LOSS_SCALE).half()

        def step() -> None:
            differentiate(gradient_of)
            gradients = [parameter.grad for parameter in parameters]
            norm = torch.stack(torch._foreach_norm(gradients)).norm() / LOSS_SCALE
            torch._foreach_mul_(gradients, (CLIP / norm).clamp(max=1) / LOSS_SCALE)
            update()

        return step

    def _head(self, classes: int, dim: int, ratio: float, batch: int, optimizer: str) -> GradientOf:
        settings = heads.settings_of(ratio, optimizer)
        if self.name == "ours":
            return heads.our_step(self._library("head"), classes, dim, batch, settings)
        centers = random_centers(classes, dim, self.device)
        if self.name == "plain":
            return heads.baseline_step(DenseHead(centers, settings))
        return heads.baseline_step(SampledHead(centers, settings, partial(torch.compile, **self._options())))

    def _iresnet(self, faces: Faces) -> tuple[IResNet, Callable[[GradientOf], None]]:
        """The network, and its forward and backward pass."""
        net = IResNet(faces.stages, faces.width, faces.side).to(self.device)
        images = torch.randn(faces.batch, 3, faces.side, faces.side, device=self.device)
        if self.name != "plain":
            images = images.contiguous(memory_format=torch.channels_last)
        if self.name == "tuned":
            net.to(memory_format=torch.channels_last)
        self._compile_each([net.stem, *net.units])
        fused = FusedIResNet(net, self._library("batch_norm")) if self.name == "ours" else None

        def step(gradient_of: GradientOf) -> None:
            net.zero_grad()
            if fused:
                fused.step(images, gradient_of)
                return
            with torch.autocast(self.device, torch.float16, cache_enabled=False):
                embeddings = net(images)
            embeddings.backward(gradient_of(embeddings.detach()))

        return net, step

    def _update(self, parameters: list[Tensor]) -> Step:
        if self.name != "ours":
            fused = True if self.name == "tuned" else None
            return torch.optim.SGD(parameters, 0.1, 0.9, weight_decay=5e-4, fused=fused).step
        library = self._library("update")
        arguments = {
            "param": parameters,
            "velocity": [torch.zeros_like(parameter) for parameter in parameters],
            "lr": torch.tensor([0.1], device=self.device),
            "buckets": list(range(len(parameters))),
            "offsets": [0] * len(parameters),
            "mu": 0.9,
            "l2": 5e-4,
            "nesterov": False,
        }
        return lambda: library.call("many_momentum", grad=[each.grad for each in parameters], **arguments)

    def _library(self, family: str) -> Library:
        path = targets.built("gpu" if self.device == "cuda" else "emulator", family)
        return Library(path, "gpu", TorchMemory(self.device, fills=False))

    def _compile_each(self, layers: Iterable[nn.Module]) -> None:
        """Layers of one shape share their code, so r100 needs nine small compilations and r50 none more."""
        if self.name == "tuned":
            for layer in layers:
                layer.forward = torch.compile(layer.forward, **self._options())

    def _options(self) -> dict[str, object]:
        # With `fullgraph`, a layer that cannot be compiled is an error, and not a slow peer.
        return {
            "dynamic": False,
            "fullgraph": True,
            "backend": "inductor" if self.device == "cuda" else "eager",
        }
