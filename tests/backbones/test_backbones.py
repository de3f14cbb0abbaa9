import subprocess
import sys
import textwrap

import numpy as np
import paddle
import pytest

import plsc
from plsc import scope
from plsc.backbones import Architecture, build_backbone
from plsc.backbones.embedder import ScopeEmbedder, WeightsEmbedder
from plsc.errors import UserError
from tests.backbones import reference
from tests.backbones.weights import random_images, random_weights, tensor_shapes
from tests.launching import environment


@pytest.fixture(autouse=True)
def fresh_program():
    plsc.init("cpu")
    static = paddle.static
    with static.program_guard(static.Program(), static.Program()), static.scope_guard(static.Scope()):
        yield


def start(layer, weights):
    executor = paddle.static.Executor(paddle.CPUPlace())
    for key, tensor in layer.state_dict().items():
        scope.write(tensor.name, weights[key])
    return executor


@pytest.mark.parametrize(
    ("backbone", "size"), [*((name, 21) for name in reference.FORWARD), ("SmallNet", 5), ("SmallNet", 32)]
)
def test_forward_matches_numpy(backbone, size):
    architecture = Architecture(backbone, 12, size)
    weights = random_weights(architecture)
    images = random_images(3, size)
    expected = reference.forward(backbone, weights, images)
    assert np.abs(expected[0] - expected[1]).max() > 1e-3 * np.abs(expected).max()
    found = WeightsEmbedder(architecture, weights)(images)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("backbone", "units"),
    [
        ("FresResNet18", [2, 2, 2, 2]),
        ("FresResNet34", [3, 4, 6, 3]),
        ("FresResNet50", [3, 4, 14, 3]),
        ("FresResNet100", [3, 13, 30, 3]),
        ("FresResNet101", [3, 4, 23, 3]),
        ("FresResNet152", [3, 8, 36, 3]),
    ],
)
def test_iresnet_depths(backbone, units):
    shapes = tensor_shapes(Architecture(backbone, 512, 112))
    last_convs = [shape for key, shape in shapes.items() if key.endswith("branch.3.conv.weight")]
    assert [last_convs.count((width, width, 3, 3)) for width in (64, 128, 256, 512)] == units
    assert shapes["linear.weight"] == (512 * 7 * 7, 512)


@pytest.mark.parametrize(
    ("backbone", "embedding_size", "millions"),
    [
        ("MobileFaceNet_128", 128, 1.0),
        ("ViT_tiny", 512, 19.1),
        ("ViT_small", 512, 76.0),
        ("ViT_base", 512, 113.8),
    ],
)
def test_sizes(backbone, embedding_size, millions):
    shapes = tensor_shapes(Architecture(backbone, embedding_size, 112))
    assert round(sum(map(np.prod, shapes.values())) / 1e6, 1) == millions


@pytest.mark.system
@pytest.mark.parametrize("backbone", ["SmallResNet", "FresResNet18", "MobileFaceNet"])
def test_both_layouts_give_the_same_embeddings_and_gradients(backbone):
    architecture = Architecture(backbone, 6, 18)
    weights = {key: np.float64(value) for key, value in random_weights(architecture).items()}
    feed = {"image": np.float64(random_images(4, 18)), "probe": np.random.default_rng(0).normal(size=(4, 6))}

    def run(data_format):
        with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
            layer = architecture.build(data_format=data_format)
            embedding = layer(paddle.static.data("image", [4, 3, 18, 18], "float64"))
            loss = (embedding * paddle.static.data("probe", [4, 6], "float64")).sum()
            gradients = paddle.static.gradients(loss, [p for p in layer.parameters() if p.trainable])
            assert data_format in {
                op.attrs().get("data_format")
                for op in loss.get_defining_op().get_parent_block().ops
                if op.name() == "pd_op.conv2d"
            }
            return start(layer, weights).run(feed=feed, fetch_list=[embedding, *gradients])

    # In float32, rounding moves some inputs across the kink of a PReLU, and gradients differ by percents.
    paddle.set_default_dtype("float64")
    try:
        for first, last in zip(run("NCHW"), run("NHWC"), strict=True):
            np.testing.assert_allclose(last, first, rtol=1e-8, atol=1e-9)
    finally:
        paddle.set_default_dtype("float32")


@pytest.mark.parametrize("backbone", ["SmallNet", "ViT_tiny"])
def test_dropout_acts_in_training_only(backbone):
    architecture = Architecture(backbone, 8, 18)
    weights = random_weights(architecture)
    images = random_images(8, 18)
    layer = architecture.build(dropout=0.5)
    image = paddle.static.data("image", [-1, 3, 18, 18], "float32")
    layer.eval()
    evaluated = layer(image)
    layer.train()
    outputs = [evaluated, layer(image), layer(image)]
    steady, first, second = start(layer, weights).run(feed={"image": images}, fetch_list=outputs)
    assert np.abs(first - second).max() > 0.1
    np.testing.assert_allclose(steady, reference.forward(backbone, weights, images), atol=1e-4)


def test_a_batch_that_is_embedded_in_parts_keeps_each_images_embedding():
    architecture = Architecture("GlyphNet", 16, 112)
    embed = WeightsEmbedder(architecture, random_weights(architecture))
    images = random_images(17, 112)
    alone = np.concatenate([embed(image[None]) for image in images])
    np.testing.assert_allclose(embed(images), alone, atol=1e-5 * np.abs(alone).max())


def test_scope_embedder_follows_the_training_weights_and_leaves_them_alone():
    architecture = Architecture("SmallNet", 8, 16)
    architecture.build()  # so that the names in training are not those of a fresh program
    layer = architecture.build(data_format="NHWC")
    names = {key: tensor.name for key, tensor in layer.state_dict().items()}
    embedder = ScopeEmbedder(architecture, names)
    images = random_images(2, 16)
    for seed in (1, 2):
        weights = random_weights(architecture, seed)
        start(layer, weights)
        np.testing.assert_allclose(
            embedder(images), reference.forward("SmallNet", weights, images), atol=1e-5
        )
        assert all(np.array_equal(scope.read(names[key]), weights[key]) for key in names)


def test_missing_extra_and_misshapen_tensors_are_named():
    architecture = Architecture("SmallNet", 8, 16)
    weights = random_weights(architecture)
    with pytest.raises(UserError, match=r"linear.weight is \[3\] in the checkpoint but \[64, 8\]"):
        WeightsEmbedder(architecture, {**weights, "linear.weight": np.zeros(3)})
    with pytest.raises(UserError, match=r"other is \[3\] in the checkpoint but absent"):
        WeightsEmbedder(architecture, {**weights, "other": np.zeros(3)})
    del weights["norm.bias"]
    with pytest.raises(UserError, match=r"norm.bias is absent in the checkpoint"):
        WeightsEmbedder(architecture, weights)


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    source = """
        import paddle

        class Net(paddle.nn.Layer):
            def __init__(self, embedding_size, image_size):
                super().__init__()
                self.linear = paddle.nn.Linear(3 * image_size**2, embedding_size)

            def forward(self, image):
                return self.linear(image.flatten(1))

        class Unflattened(paddle.nn.Identity):
            def __init__(self, embedding_size):
                super().__init__()

        class Demanding(paddle.nn.Layer):
            def __init__(self, embedding_size, depth): ...

        def make(embedding_size):
            return embedding_size
    """
    (tmp_path / "own_net.py").write_text(textwrap.dedent(source))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("own_net", None)


@pytest.mark.parametrize("path", ["own_net:Net", "own_net.Net"])
def test_own_layer_from_the_working_folder(own_module, path):
    architecture = Architecture(path, 5, 4)
    weights = random_weights(architecture)
    images = random_images(2, 4)
    expected = images.reshape(2, -1) @ weights["linear.weight"] + weights["linear.bias"]
    np.testing.assert_allclose(WeightsEmbedder(architecture, weights)(images), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("fresresnet50", "did you mean FresResNet50"),
        ("own_net:make", "must give a paddle.nn.Layer, not int"),
        ("pathlib:Path", "not a subclass of paddle.nn.Layer"),
        ("own_net:Absent", "cannot be imported"),
        ("absent_module:Net", "No module named 'absent_module'"),
        ("nets/own_net.py", "package.module:Class"),
        ("own_net:Demanding", "depth"),
        ("own_net:Unflattened", r"must return one tensor \[batch, 5\]"),
        ("ViT_tiny", "image_size 4 is smaller"),
    ],
)
def test_refusals(own_module, name, message):
    with pytest.raises(UserError, match=message):
        WeightsEmbedder(Architecture(name, 5, 4), {})


def test_dropout_is_not_silently_ignored(own_module):
    with pytest.raises(UserError, match="takes no `dropout`"):
        build_backbone("own_net:Net", 5, 4, dropout=0.1)


@pytest.mark.system
def test_names_are_checked_without_paddle():
    code = "import sys, plsc.backbones as b; b.check_backbone_name('a.B'); sys.exit('paddle' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=environment()).returncode == 0
