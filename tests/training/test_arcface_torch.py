"""The recipes that follow arcface_torch take the steps of a PyTorch version of it, in float64."""

import math

import numpy as np
import pytest

from plsc.checkpoint import open_checkpoint
from tests.training.beside_arcface_torch import BATCH, record
from tests.training.runs import assert_same_weights, train

STEPS = 5
# What arcface_torch's configs say: the margins m2 and m3, the weight decay, and the batches of a step.
CONFIGS = {
    "ms1mv2_r100": (0.5, 0, 5e-4, 1),
    "glint360k_r100": (0, 0.4, 1e-4, 1),
    "webface42m_r100": (0, 0.4, 5e-4, 1),
    "webface42m_vit_b": (0, 0.4, 0.1, 12),
}


class Networks:
    """IResNet-18 and the face ViT in training mode, as functions of their weights."""

    def __init__(self, torch, weights):
        self.torch = torch
        self.f = torch.nn.functional
        self.w = weights

    def norm(self, x, name, epsilon=1e-5):
        return self.f.batch_norm(
            x, None, None, self.w[f"{name}.weight"], self.w[f"{name}.bias"], True, eps=epsilon
        )

    def conv(self, x, name, stride=1):
        filters = self.w[f"{name}.weight"]
        return self.f.conv2d(x, filters, stride=stride, padding=filters.shape[-1] // 2)

    def linear(self, x, name):
        return self.f.linear(x, self.w[f"{name}.weight"], self.w.get(f"{name}.bias"))

    def layer_norm(self, x, name):
        return self.f.layer_norm(x, x.shape[-1:], self.w[f"{name}.weight"], self.w[f"{name}.bias"])

    def iresnet(self, x, _):
        x = self.f.prelu(self.norm(self.conv(x, "conv1"), "bn1"), self.w["prelu.weight"])
        for unit, stride in ((f"layer{stage}.{at}", 2 - at) for stage in range(1, 5) for at in (0, 1)):
            y = self.norm(self.conv(self.norm(x, f"{unit}.bn1"), f"{unit}.conv1"), f"{unit}.bn2")
            y = self.conv(self.f.prelu(y, self.w[f"{unit}.prelu.weight"]), f"{unit}.conv2", stride)
            if stride == 2:
                x = self.norm(self.conv(x, f"{unit}.downsample.0", 2), f"{unit}.downsample.1")
            x = x + self.norm(y, f"{unit}.bn3")
        return self.norm(self.linear(self.norm(x, "bn2").flatten(1), "fc"), "features")

    def vit(self, x, noise):
        x = self.f.conv2d(x, self.w["patch_embed.proj.weight"], self.w["patch_embed.proj.bias"], 9)
        tokens = x.flatten(2).transpose(1, 2) + self.w["pos_embed"]
        kept = self.torch.tensor(noise.argsort(1)[:, : int(noise.shape[1] * 0.95)])
        kept = kept[..., None].expand(-1, -1, tokens.shape[2])
        x = tokens.gather(1, kept)
        for block in (f"blocks.{number}" for number in range(12)):
            thirds = self.linear(self.layer_norm(x, f"{block}.norm1"), f"{block}.attn.qkv")
            heads = thirds.unflatten(2, (3, 8, -1)).permute(2, 0, 3, 1, 4)
            attended = self.f.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
            x = x + self.linear(attended, f"{block}.attn.proj")
            hidden = self.f.relu6(self.linear(self.layer_norm(x, f"{block}.norm2"), f"{block}.mlp.fc1"))
            x = x + self.linear(hidden, f"{block}.mlp.fc2")
        x = self.w["mask_token"].expand_as(tokens).scatter(1, kept, self.layer_norm(x, "norm")).flatten(1)
        x = self.norm(self.linear(x, "feature.0"), "feature.1", 2e-5)
        return self.norm(self.linear(x, "feature.2"), "feature.3", 2e-5)


def repeat(torch, recipe, recorded, dtype="float64"):
    """Returns each step's loss, and the weights at the end."""
    m2, m3, decay, batches = CONFIGS[recipe]
    f = torch.nn.functional
    is_vit = "vit" in recipe
    weights = {
        name: torch.tensor(values, dtype=getattr(torch, dtype), requires_grad=name != "features.weight")
        for name, values in recorded["before"].items()
        if name.rpartition(".")[2] not in ("running_mean", "running_var", "num_batches_tracked")
    }
    networks = Networks(torch, weights)
    rate = 0.001 * BATCH / 2048 if is_vit else 0.1 * BATCH / 1024
    trained = [each for each in weights.values() if each.requires_grad]
    if is_vit:
        optimizer = torch.optim.AdamW(trained, weight_decay=decay)
    else:
        optimizer = torch.optim.SGD(trained, momentum=0.9, weight_decay=decay)
    warmup = recorded["warmup"] * batches
    total = STEPS * batches
    losses = []
    for run, sample in enumerate(map(np.sort, recorded["samples"])):
        images = (
            torch.tensor(recorded["images"][0, run]).to(weights["centers"]).permute(0, 3, 1, 2) / 127.5 - 1
        )
        features = (networks.vit if is_vit else networks.iresnet)(images, recorded["noise"])
        cosines = f.normalize(features) @ f.normalize(weights["centers"][sample]).T
        targets = torch.tensor(np.searchsorted(sample, recorded["labels"][0, run]))
        margins = (torch.cos(torch.acos(cosines) + m2) - m3 - cosines).detach()
        loss = f.cross_entropy(64 * (cosines + margins * f.one_hot(targets, len(sample))), targets)
        loss.backward()
        losses.append(loss.item())
        if (run + 1) % batches == 0:
            share = run / warmup if run < warmup else 1 - (run - warmup) / (total - warmup)
            optimizer.param_groups[0]["lr"] = rate * share
            torch.nn.utils.clip_grad_norm_([weights[name] for name in weights if name != "centers"], 5)
            optimizer.step()
            optimizer.zero_grad()
    return np.reshape(losses, (STEPS, batches)).mean(1), {
        name: x.detach().numpy() for name, x in weights.items()
    }


@pytest.mark.peers
@pytest.mark.parametrize("recipe", CONFIGS)
def test_a_recipe_takes_arcface_torchs_steps(recipe, tmp_path):
    torch = pytest.importorskip("torch")
    recorded = record(recipe, STEPS, tmp_path)
    losses, weights = repeat(torch, recipe, recorded)
    np.testing.assert_allclose(recorded["losses"], losses, rtol=1e-3)

    def distance(others):
        return math.hypot(*(np.linalg.norm(others[name] - weights[name]) for name in weights))

    if "vit" in recipe:  # AdamW makes a whole step of a gradient that is only rounding, in PyTorch too.
        allowed = 1.5 * distance(repeat(torch, recipe, recorded, "float32")[1])
    else:
        allowed = 0.01 * distance(recorded["before"])
    assert distance(recorded["after"]) < allowed


def test_an_iresnet_starts_as_arcface_torchs_does(tmp_path):
    network = {"backbone": "FresResNet18", "image_size": 16, "follow_arcface_torch": True}
    weights = open_checkpoint(train(tmp_path, **network, train_num=1, lr=0)).backbone_weights()
    np.testing.assert_allclose([each.std() for each in weights.values() if each.ndim == 4], 0.1, rtol=0.05)
    assert np.abs(weights["linear.weight"]).max() == pytest.approx(512**-0.5, rel=0.01)


def test_a_run_keeps_its_masking_and_resumes_exactly(tmp_path, capsys):
    settings = {"backbone": "tests.training.tiny_nets:TinyViT", "image_size": 18, "save_interval_step": 2}
    whole = train(tmp_path / "whole", **settings, train_num=4, patch_masking=0.3)
    last = open_checkpoint(whole)
    assert "mask_token" in last.manifest.state.read(last.path)
    resumed = train(
        tmp_path / "resumed", **settings, train_num=4, resume=True, checkpoint_dir=whole / "step-00000002"
    )
    assert_same_weights(whole, resumed)
    train(whole, 2, **settings, train_num=6, resume=True, patch_masking=0.1)
    assert "patch_masking is 0.1, but checkpoint" in capsys.readouterr().err
