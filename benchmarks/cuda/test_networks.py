"""The fused networks that are timed are no further from float64 than PyTorch's mixed precision is.

run.py runs these, with one target in PLSC_KERNEL_TARGETS whose memory is PyTorch's.
"""

import copy

import pytest
import torch

from benchmarks.baseline.networks import IResNet
from benchmarks.cuda.iresnet import FusedIResNet
from benchmarks.cuda.transformer import Block, through
from tests.kernels.standalone import targets

(TARGET,) = targets.chosen()
IS_REAL = TARGET == "gpu"
DEVICE = "cuda" if IS_REAL else "cpu"


def outcome(net, output):
    return output.detach().double(), torch.cat([each.grad.flatten() for each in net.parameters()]).double()


def assert_as_near(ours, theirs, exact, record_property):
    for own, peer, expected in zip(ours, theirs, exact, strict=True):
        ratio = float((own - expected).norm() / (peer - expected).norm())
        record_property("error", f"{ratio} 1.5")
        assert ratio <= 1.5


def test_an_iresnet(record_property):
    torch.manual_seed(0)
    stages, width, side = ((2, 2, 2, 2), 64, 112) if IS_REAL else ((2, 1), 8, 16)
    fused = IResNet(stages, width, side).to(DEVICE)
    plain = copy.deepcopy(fused)
    exact = copy.deepcopy(fused).double()
    images = torch.randn(32, 3, side, side, device=DEVICE).contiguous(memory_format=torch.channels_last)
    by = torch.randn(32, fused.dim, device=DEVICE).half()

    expected = exact(images.double())
    expected.backward(by.double())
    with torch.autocast(DEVICE, torch.float16):
        theirs = plain(images)
    theirs.backward(by)
    ours = FusedIResNet(fused, targets.load(TARGET, "batch_norm")).step(images, lambda _: by)
    assert_as_near(outcome(fused, ours), outcome(plain, theirs), outcome(exact, expected), record_property)


@pytest.mark.parametrize("gelu", [False, True])
def test_four_blocks(gelu, record_property):
    torch.manual_seed(0)
    tokens, width = (144, 512) if IS_REAL else (9, 32)
    blocks = torch.nn.ModuleList(Block(width, 8, gelu) for _ in range(4)).to(DEVICE)
    x, by = torch.randn(2, 8, tokens, width, device=DEVICE)
    keep = (torch.arange(8, device=DEVICE) != 2) * 1.25

    def run(dtype, library=None):
        own = copy.deepcopy(blocks).to(dtype)
        y = through(own, x.to(dtype), keep, library)
        y.backward(by.half().to(y.dtype))
        return outcome(own, y)

    ours = run(torch.float32, targets.load(TARGET, "tokens"))
    assert_as_near(ours, run(torch.float32), run(torch.float64), record_property)
