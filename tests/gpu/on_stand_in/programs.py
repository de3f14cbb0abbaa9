"""The programs that one GPU gets, run."""

import numpy as np
import paddle
import pytest

import passes
import plsc
from plsc import scope
from plsc.backbones import Architecture
from plsc.check import whole_step
from plsc.device.gpu import Gpu
from plsc.errors import UserError
from plsc.step import gradients
from plsc.trials.running import cases
from tests.convert.hub_cases import tune, written
from tests.convert.onnx_cases import CLASS_TOKEN, attention_weights, write
from tests.export.checkpoints import write_checkpoint
from tests.gpu.on_stand_in.steps import kernels, model_of, second_step
from tests.head import beyond_faces
from tests.training.runs import metrics, train

# `make device-check` has the quick cases. With them, these take every route through the head and the update.
ROUTES = {
    "graph": (
        *("sphereface, sampled update", "combined margin, dense", "sparse_momentum", "plain softmax"),
        *("adaface", "accumulation", "decoupled decay", "sgd", "adamw, dense", "bfloat16 backbone"),
        "adagrad",
    ),
    "native": (
        "cosface, every class",
        "sparse_momentum",
        "decoupled decay",
        "adamw, accumulation",
        "adamw, sampled",
        "adagrad, decoupled decay",
    ),
}


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in ROUTES for name in ROUTES[kind]])
def test_a_route_agrees_with_float64(kind, name):
    scenario = cases(kind, quick=False)[name]
    np.testing.assert_array_less(scenario.errors(), scenario.tolerance)


@pytest.mark.parametrize(
    ("backbone", "dtype"),
    [("SmallResNet", "bfloat16"), ("MobileFaceNet", "float16"), ("ViT_tiny", "float16")],
)
def test_a_backbone_stays_in_half_precision(backbone, dtype):
    outcome, log = second_step(model_of(backbone, amp_dtype=dtype, dropout=0.1))
    assert np.isfinite(outcome.loss) and kernels(log, "conv2d")
    for name in ("conv2d", "depthwise_conv2d", "prelu", "batch_norm"):
        assert set(kernels(log, name) + kernels(log, f"{name}_grad")) <= {dtype}, name


@pytest.mark.parametrize("source", ["small_resnet26t", "small_Dinov2WithRegistersModel", "ONNX"])
def test_a_published_model_tunes_in_half_precision(source, card, tmp_path):
    if source == "ONNX":
        file = write(tmp_path / "model.onnx", CLASS_TOKEN, attention_weights(3), 3)
        given = {"pretrained": file, "preprocessing": "insightface"}
    else:
        given = {"pretrained": written(source, tmp_path), "image_size": 32, "embedding_size": 6}
    losses = []
    for fp16 in (False, True):
        card.take_log()
        last = tune(**given, output=tmp_path / str(fp16), fp16=fp16, batch_size=8, train_num=2, num_classes=4)
        losses.append([record["loss"] for record in metrics(last.parent) if "loss" in record])
    assert set(kernels(card.take_log(), "conv2d_grad")) == {"float16"}
    np.testing.assert_allclose(*losses, rtol=0.02)


def test_a_teacher_runs_in_half_precision_and_gets_no_gradient(card, tmp_path):
    write_checkpoint(tmp_path / "teacher", Architecture("SmallNet", 8, 16))
    given = {
        "teacher": tmp_path / "teacher",
        "image_size": 16,
        "train_num": 1,
        "random_mirror": False,
        "fp16": False,
    }
    cosines = []
    for once in (True, False):
        card.take_log()
        cosines += [metrics(train(tmp_path / str(once), teacher_once=once, **given))[0]["teacher_cosine"]]
    log = card.take_log()
    assert "float16" in kernels(log, "conv2d") and not kernels(log, "conv2d_grad")
    assert cosines[0] == pytest.approx(cosines[1], abs=0.002)


def test_the_black_list_keeps_prelu_in_float32():
    _, log = second_step(model_of("plsc.check.whole_step:Network", custom_black_list=["prelu"]))
    assert kernels(log, "prelu") == ["float32"] and kernels(log, "depthwise_conv2d") == ["float16"]


def test_only_the_stock_heads_products_are_in_half_precision(card):
    cases("graph", quick=True)["float16 backbone"].errors()
    log = card.take_log()
    assert set(kernels(log, "matmul")) == {"float16", "float64"}  # the second for the lazy table's history
    for name in ("exp", "log", "sum", "max", "rsqrt"):
        assert kernels(log, name) and "float16" not in kernels(log, name), name


def test_the_cudnn_flags_are_set_unless_the_user_has(card, monkeypatch):
    assert (
        card.flags["FLAGS_cudnn_exhaustive_search"] and card.flags["FLAGS_conv_workspace_size_limit"] == 4000
    )
    monkeypatch.setenv("FLAGS_cudnn_deterministic", "True")
    monkeypatch.setenv("FLAGS_conv_workspace_size_limit", "64")
    monkeypatch.setenv("FLAGS_cudnn_batchnorm_spatial_persistent", "0")
    monkeypatch.setattr(card, "flags", {})
    Gpu.set_up(card, None, True)
    model_of("SmallNet")
    assert not card.flags


def test_the_persistent_batch_norm_is_only_for_float16_in_nhwc(card):
    for choices in (
        {},
        {"fp16": False},
        {},
        {"data_format": "NCHW"},
        {"amp_dtype": "bfloat16", "data_format": "NHWC"},
    ):
        model_of("SmallNet", **choices)
        assert card.flags["FLAGS_cudnn_batchnorm_spatial_persistent"] == (not choices)


@pytest.mark.parametrize("optimizer", ["momentum", "adamw"])
def test_merged_updates_equal_the_stock_ones_over_several_launches(optimizer):
    def trained(kind):
        main = paddle.static.Program()
        startup = paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            sizes = [1 + 3 * i for i in range(70)] + [4096, 4097, 9000]
            starts = [paddle.nn.initializer.Assign(np.linspace(-1, 1, n, dtype="float32")) for n in sizes]
            weights = [
                paddle.create_parameter([n], "float32", default_initializer=start)
                for n, start in zip(sizes, starts, strict=True)
            ]
            head = plsc.LargeScaleClassifier(50, 4, 0.5, kernels=kind, center_update="sampled")
            loss = head(paddle.ones([2, 4]), paddle.zeros([2], "int64")) + paddle.concat(weights).exp().sum()
            make = paddle.optimizer.AdamW if optimizer == "adamw" else paddle.optimizer.Momentum
            plsc.minimize(make(0.01, weight_decay=0.1), loss)
        executor = paddle.static.Executor()
        for program in (startup, main, main, main):
            executor.run(program)
        assert (f"plsc_many_{optimizer}" in str(main)) == (kind == "native")
        return np.concatenate([scope.read(each.name) for each in weights])

    np.testing.assert_allclose(trained("native"), trained("graph"), atol=1e-6)


@pytest.mark.parametrize("kind", ["graph", "native"])
def test_a_label_out_of_range_skips_the_step(kind):
    head = plsc.LargeScaleClassifier(50, 4, 0.5, kernels=kind)
    loss = head(paddle.create_parameter([2, 4], "float32"), paddle.static.data("y", [2], "int64"))
    step = plsc.minimize(paddle.optimizer.Momentum(0.1), loss)
    executor = paddle.static.Executor()
    executor.run(paddle.static.default_startup_program())
    for labels, skipped in (([0, 49], False), ([0, 50], True), ([-1, 3], True)):
        assert executor.run(feed={"y": np.array(labels)}, fetch_list=[step.skipped])[0].item() == skipped


def test_the_memory_that_counts_is_what_is_free(card):
    head = plsc.LargeScaleClassifier(1_900_000, 512, 0.001, kernels="graph")  # 7.3 of the card's 8 GiB
    loss = head(paddle.create_parameter([2, 512], "float32"), paddle.static.data("y", [2], "int64"))
    scope.write("another job's", np.zeros(1 << 30, np.uint8))
    # cuDNN's workspace takes another 3.9 GiB.
    with pytest.raises(UserError, match=r"need about 7\.3 GiB .* which has (3\.[01]|2\.\d) GiB"):
        plsc.minimize(paddle.optimizer.Momentum(0.1), loss)


def test_a_lazy_table_of_ones_own_catches_up():
    table = paddle.nn.Embedding(20, 3)
    paddle.optimizer.Momentum(0.1, weight_decay=0.5).minimize(table(paddle.zeros([2], "int64")).sum())
    main = paddle.static.default_main_program()
    startup = paddle.static.default_startup_program()
    passes.optimize_table(main, table.weight.name, startup)
    executor = paddle.static.Executor()
    executor.run(startup)
    before = scope.read(table.weight.name)
    executor.run(main)
    passes.catch_up(main)
    np.testing.assert_allclose(scope.read(table.weight.name)[1:], 0.95 * before[1:], rtol=1e-6)


def test_top_k():
    beyond_faces.top_k(sub_centers=2)


def test_an_input_table_is_rewritten_after_minimize():
    beyond_faces.input_table(fewest=1, backbone_grad_clip=0.5)


@pytest.mark.parametrize(
    ("backbone", "frozen"),
    [
        ("FresResNet18", ["body.0", "body.1"]),
        ("SmallResNet", ["50%"]),
        ("ViT_tiny", ["patches", "positions"]),
    ],
)
def test_the_first_trained_norm_is_asked_for_its_inputs_gradient(backbone, frozen):
    """The simulated GPU refuses the form that Paddle's GPU kernels get wrong."""
    assert np.isfinite(second_step(model_of(backbone, freeze_layers=frozen, kernels="graph"))[0].loss)


def test_plsc_check_has_a_frozen_prefix(monkeypatch):
    assert all(verdict.passed for verdict in whole_step.frozen_prefix("graph"))
    monkeypatch.setattr(gradients, "_ask_for_both_gradients", lambda _: None)
    with pytest.raises(OSError, match="_grad is not safe on a GPU without its input's gradient"):
        list(whole_step.frozen_prefix("graph"))


def test_a_vit_is_in_half_precision_but_for_its_residual_stream():
    _, log = second_step(model_of("ViT_tiny", kernels="graph"))
    for name in ("softmax", "relu6", "softmax_grad", "relu6_grad", "transpose", "split_with_num"):
        assert kernels(log, name).count("float16") >= 12 > kernels(log, name).count("float32"), name
    assert set(kernels(log, "layer_norm")) == {"float32"}


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_own_arrays_reach_the_card_as_they_are(dtype, tmp_path):
    """Each step's extra loss is the mean of its batch, which is the whole set."""

    class Net(paddle.nn.Layer):
        def forward(self, x):
            return x.astype("float32")

    data = [(np.array([n + 1.25, 2, 3, 4], dtype), n % 2) for n in range(4)]
    sizes = {"batch_size": 4, "num_workers": 0, "train_num": 3, "log_interval_step": 1, "fp16": False}
    records = []
    first = lambda embeddings, _: embeddings[:, 0].mean()  # noqa: E731
    plsc.train(data=data, backbone=Net, extra_loss=first, on_log=records.append, output=tmp_path, **sizes)
    assert [record["extra_loss"] for record in records] == [np.mean([array[0] for array, _ in data])] * 3


class Flattens(paddle.nn.Layer):
    def __init__(self, data_format, transposes_back):
        super().__init__()
        self.is_last = data_format == "NHWC"
        self.transposes_back = transposes_back
        self.conv = paddle.nn.Conv2D(3, 8, 4, 4, data_format=data_format)

    def forward(self, x):
        x = self.conv(x.transpose([0, 2, 3, 1]) if self.is_last else x)
        return (x.transpose([0, 3, 1, 2]) if self.is_last and self.transposes_back else x).flatten(1)


def test_a_layer_must_be_the_same_function_in_both_layouts(tmp_path):
    data = {"use_synthetic_dataset": True, "num_classes": 8, "image_size": 8, "num_workers": 0}
    same = {**data, "backbone": Flattens, "batch_size": 4, "train_num": 1, "data_format": "NHWC"}
    assert plsc.train(**same, backbone_args={"transposes_back": True}, output=tmp_path / "right").last
    with pytest.raises(UserError, match="other embeddings with data_format NHWC"):
        plsc.train(**same, backbone_args={"transposes_back": False}, output=tmp_path / "wrong")
