"""The rewritten program against Paddle's built-in ops, in float32 and in float64."""

import numpy as np
import paddle
import pytest
from paddle import nn

import plsc
from passes import ir
from plsc import device, scope
from plsc.backbones import build_backbone, iresnet, resnet
from tests.fusion.programs import chain, check, cut, fuse, images, kinds, model, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IMAGE_OPS = ("conv2d", "depthwise_conv2d", "batch_norm", "prelu", "pool2d")


@pytest.fixture(autouse=True)
def static_mode():
    plsc.init("cpu")


def stock_image_ops(built):
    program = getattr(built, "main", built)
    return [
        ir.kind(op)
        for op in program.global_block().ops
        if ir.kind(op).startswith(IMAGE_OPS) and len(op.operand_source(0).shape) == 4
    ]


def conv(inputs=3, outputs=7, kernel=3, padding=1, **options):
    return lambda: nn.Conv2D(inputs, outputs, kernel, padding=padding, bias_attr=False, **options)


def norm(**options):
    return lambda: nn.BatchNorm2D(7, **options)


def prelu(slopes=7):
    return lambda: nn.PReLU(slopes)


def pool(**options):
    return lambda: nn.MaxPool2D(2, **options)


def frozen(make):
    def make_frozen():
        layer = make()
        for parameter in layer.parameters():
            parameter.stop_gradient = True
        return layer

    return make_frozen


def evaluating(make):
    def make_evaluating():
        layer = make()
        layer.eval()
        return layer

    return make_evaluating


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (conv(3, 64), (3, 16, 16)),
        (conv(67, 70), (67, 5, 7)),
        (conv(17, 33, stride=2), (17, 9, 8)),
        (conv(20, 130, 1, 0, stride=2), (20, 7, 6)),
        (conv(3, 9, 7, 3, stride=2), (3, 13, 19)),
        (conv(4, 5, (2, 3), (0, 2), stride=(3, 1), dilation=(1, 2)), (4, 10, 7)),
        (conv(4, 5, 3, [0, 1, 2, 3]), (4, 6, 5)),
        (conv(4, 5, 3, "VALID"), (4, 6, 5)),
        (conv(6, 9, groups=3), (6, 6, 5)),
        (conv(70, 70, groups=70, stride=2), (70, 7, 8)),
        (conv(19, 19, 5, 0, groups=19), (19, 5, 5)),
        (conv(3, 6, groups=3), (3, 6, 5)),
        (lambda: nn.Conv2D(1, 1, 3), (1, 6, 5)),
    ],
)
def test_convolution(make, shape):
    assert stock_image_ops(check(make, shape)) == []


@pytest.mark.parametrize(
    ("layers", "size"),
    [
        ([norm()], (5, 7)),
        ([prelu()], (5, 7)),
        ([prelu(1)], (1, 1)),
        ([pool()], (7, 37)),
        ([pool()], (1, 3)),
        ([pool(ceil_mode=True)], (7, 33)),
        ([norm(momentum=0.7, epsilon=0.01), prelu()], (4, 4)),
        ([norm(), nn.ReLU, pool(ceil_mode=True)], (9, 35)),
        ([norm(), prelu(), pool()], (32, 32)),
        ([norm(), pool()], (5, 6)),
        ([nn.ReLU, pool()], (6, 6)),
        ([norm(use_global_stats=True), prelu()], (5, 7)),
        ([evaluating(norm()), nn.ReLU], (5, 7)),
        ([frozen(norm()), frozen(prelu())], (5, 7)),
    ],
)
def test_stage_becomes_one_op(layers, size):
    program = check(chain(*layers), (7, *size))
    assert stock_image_ops(program) == []
    assert kinds(program.main).count("batch_norm") == kinds(program.main).count("batch_norm_backward") == 1


@pytest.mark.parametrize(
    ("layers", "input_grad"),
    [
        ([conv(7, 7), norm()], False),
        ([norm(), conv(7, 7)], False),
        ([prelu(), conv(7, 7)], False),
        ([frozen(conv(7, 7)), norm()], True),
        ([frozen(conv(7, 7)), frozen(norm()), prelu(), pool()], False),
        ([frozen(conv(7, 7)), frozen(norm()), nn.ReLU, pool(), conv(7, 7)], False),
    ],
)
def test_gradients_that_nobody_needs(layers, input_grad):
    assert stock_image_ops(check(chain(*layers), (7, 6, 5), input_grad=input_grad)) == []


def biased(**options):
    return lambda: nn.Conv2D(7, 7, 3, padding=1, **options)


@pytest.mark.parametrize(
    "layers",
    [
        [biased(), nn.ReLU6],
        [biased(groups=7), nn.ReLU],
        [conv(7, 7), nn.ReLU6],
        [frozen(biased()), nn.ReLU6],
        [biased(weight_attr=paddle.ParamAttr(trainable=False))],
    ],
)
def test_a_convolution_takes_its_bias_and_its_activation(layers):
    large = [5 * batch for batch in images((7, 6, 5), sizes=(5, 1))]  # Some outputs are above 6.
    found = kinds(check(chain(*layers), (7, 6, 5), large).main)
    assert not {"relu", "relu6", "add_grad"} & set(found)


class AfterAConvolution(nn.Layer):
    def __init__(self, finish):
        super().__init__()
        self.conv = biased()()
        self.offset = self.create_parameter([1, 1, 1, 5])
        self.finish = finish

    def forward(self, x):
        return self.finish(self, self.conv(x), x)


@pytest.mark.parametrize(
    "finish",
    [
        lambda layer, y, x: nn.functional.relu6(y) + y,
        lambda layer, y, x: nn.functional.relu6(cut(y)) + x,
        lambda layer, y, x: nn.functional.relu6(y + layer.offset),
    ],
    ids=["read twice", "cut gradient", "not a bias"],
)
def test_an_activation_stays_where_it_cannot_join_the_convolution(finish):
    assert "relu6" in kinds(check(lambda: AfterAConvolution(finish), (7, 6, 5)).main)


class Tangled(nn.Layer):
    """Layers applied twice, and a stage whose inner values are used elsewhere too."""

    def __init__(self):
        super().__init__()
        self.conv = conv(7, 7)()
        self.norm = norm()()
        self.prelu = prelu()()
        self.pool = pool()()

    def forward(self, x):
        normalized = self.norm(self.conv(x))
        activated = self.prelu(self.norm(self.conv(self.prelu(normalized) + normalized)))
        return self.pool(activated) + self.pool(activated * 2)


def test_shared_layers_and_branches():
    assert stock_image_ops(check(Tangled, (7, 6, 5))) == []


@pytest.mark.parametrize(("name", "size"), [("SmallNet", 18), ("SmallResNet", 17)])
def test_bundled_backbones(name, size):
    shape = (3, size, size)
    program = check(lambda: build_backbone(name, 8, size), shape, images(shape, [6]), input_grad=False)
    assert stock_image_ops(program) == []


def test_first_of_equal_maxima_takes_the_gradient():
    coarse = [np.round(batch) for batch in images((7, 6, 7))]
    check(chain(prelu(), pool(ceil_mode=True)), (7, 6, 7), coarse)


def test_variance_survives_a_large_mean():
    shifted = [batch + 1000 for batch in images((7, 8, 8), [4])]
    native = model(norm(), (7, 8, 8), native=True)
    np.testing.assert_allclose(
        train(native, shifted)[0], train(model(norm(), (7, 8, 8), "float64"), shifted)[0], atol=3e-4
    )


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_overflow_reaches_the_output(bad):
    built = model(chain(conv(), nn.ReLU, pool()), (3, 6, 6), native=True)
    (batch,) = images((3, 6, 6), [2])
    batch[1, 0, 2, 2] = bad
    output = train(built, [batch])[0]
    assert np.isfinite(output[0]).all()
    assert not np.isfinite(output[1]).all()


@pytest.mark.parametrize(
    ("make", "shape", "dtype"),
    [
        (conv(7, 7, padding="SAME", stride=2), (7, 6, 6), "float32"),
        (chain(conv(7, 7, data_format="NHWC"), norm(data_format="NHWC")), (6, 6, 7), "float32"),
        (chain(conv(7, 7), norm(), prelu(), pool()), (7, 6, 6), "float64"),
        (norm(), (7, 1, 1), "float32"),
        (norm(weight_attr=False, bias_attr=False), (7, 6, 6), "float32"),
        (evaluating(norm(use_global_stats=False)), (7, 6, 6), "float32"),
        (chain(nn.ReLU, lambda: nn.MaxPool2D(3, 2), lambda: nn.AvgPool2D(2)), (7, 9, 9), "float32"),
        (chain(pool(padding=1), pool(stride=1)), (7, 6, 6), "float32"),
    ],
)
def test_uncovered_ops_stay_and_need_no_compiler(make, shape, dtype, monkeypatch):
    monkeypatch.setattr(device.current(), "load_kernels", None)
    assert kinds(model(make, shape, dtype, native=True).main) == kinds(model(make, shape, dtype).main)


def test_the_report_says_why_a_layer_stays():
    notes = model(chain(conv(7, 7, padding="SAME"), norm(bias_attr=False)), (7, 6, 6), native=True).notes
    assert "left 1 convolution(s) in built-in ops, as the kernels take neither SAME" in notes
    assert "left 1 batch norm(s) in built-in ops, as it lacks a scale or a bias" in notes
    notes = model(chain(norm(), nn.ReLU), (7, 6, 6), native=True, fetchable=lambda _: None).notes
    assert "left 1 ReLU(s)" in notes and "was not given `fetchable`" in notes


@pytest.mark.parametrize(
    ("make", "sums"),
    [
        (lambda: iresnet.Unit(7, 7, 1, "NCHW"), 0),
        (lambda: iresnet.Unit(7, 9, 2, "NCHW"), 0),
        # Its input is read by a convolution and by the sum, and by no norm.
        (lambda: resnet.Unit([conv(7, 7)(), norm()()], []), 1),
    ],
)
def test_a_unit_keeps_no_sum_of_its_own(make, sums):
    built = check(chain(conv(7, 7), make), (7, 6, 5))
    assert not stock_image_ops(built) and not {"add", "add_grad"} & set(kinds(built.main))
    assert kinds(built.main).count("add_n") == sums


class Wired(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.first = norm()()
        self.second = norm()()
        self.prelu = prelu()()
        self.pool = pool()()
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def late_sum(net, x):
    early = net.first(x)
    return net.first(x * 3 + 1) * x + early


@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: net.pool(net.prelu(x + net.first(x))),
        lambda net, x: net.first(x) + net.first(x * 2 + 1),
        lambda net, x: net.first(x * x) + net.second(x) + net.prelu(x),
        lambda net, x: net.first(x) + x.mean(0, keepdim=True),
        lambda net, x: net.first(x) + x.mean([2, 3], keepdim=True),
        lambda net, x: (y := net.first(x)) + y,
        lambda net, x: cut(net.first(x)) + net.second(x),
        lambda net, x: net.first(x).detach() + net.second(x),
        late_sum,
    ],
)
def test_sums_that_are_wired_otherwise(function):
    check(lambda: Wired(function), (7, 6, 5))


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize(("make", "shape"), [(norm(), (7, 2, 3)), (lambda: nn.BatchNorm1D(7), (7,))])
def test_the_running_variance_is_the_unbiased_one(make, shape, native):
    (batch,) = images(shape, [3])
    built = model(make, shape, native=native)
    before = train(built, [])[-1]
    after = train(built, [batch])[-1]
    variance = np.moveaxis(batch, 1, 0).reshape(7, -1).astype(float).var(1, ddof=1)
    np.testing.assert_allclose(after, 0.9 * before + 0.1 * variance, rtol=1e-6)


def test_a_lone_value_leaves_the_running_variance_finite():
    assert np.isfinite(train(model(lambda: nn.BatchNorm1D(7), (7,)), images((7,), [1]))[-1]).all()


class Keeping(nn.Sequential):
    """Keeps each layer's output, deep inside containers that the garbage collector does not list."""

    def forward(self, x):
        self.outputs = ()
        for layer in self.children():
            x = layer(x)
            self.outputs += ({"value": (x,)},)
        return x


def test_held_values_stay_fetchable_and_change_no_bit():
    layers = [conv(), norm(), prelu(), pool()]
    shape = (3, 9, 21)
    networks = []

    def keeping():
        networks.append(Keeping(*(make() for make in layers)))
        return networks[-1]

    fused = model(chain(*layers), shape, native=True)
    held = model(keeping, shape, native=True, fetchable=lambda _: None)
    stock = model(keeping, shape)
    assert (kinds(fused.main).count("batch_norm"), kinds(held.main).count("batch_norm")) == (1, 3)
    for ours, theirs in zip(train(fused, images(shape)), train(held, images(shape)), strict=True):
        np.testing.assert_array_equal(ours, theirs)

    for built, network in zip((held, stock), networks, strict=True):
        built.fetch += [output["value"][0] for output in network.outputs]
    for ours, theirs in zip(train(held, images(shape)), train(stock, images(shape)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())


def test_a_stage_is_cut_at_a_value_that_is_named_and_gives_no_other():
    built = model(
        lambda: Keeping(norm()(), prelu()(), pool()()),
        (7, 4, 4),
        native=True,
        fetchable=lambda network: network.outputs[0]["value"],
    )
    normed, activated, _ = (output["value"][0] for output in built.network.outputs)
    assert kinds(built.main).count("batch_norm") == 2
    built.fetch = [built.fetch[0], normed]
    assert train(built, images((7, 4, 4)))[1].shape == (5, 7, 4, 4)
    built.fetch.append(activated)
    with pytest.raises(RuntimeError, match=r"pd_op\.fetch"):
        train(built, images((7, 4, 4)))


def test_forward_program_with_open_sizes():
    main = paddle.static.Program()
    startup = paddle.static.Program()
    with paddle.static.program_guard(main, startup):
        output = chain(conv(padding=0), prelu(), pool())()(paddle.static.data("x", [-1, 3, -1, -1]))
    executor = paddle.static.Executor(paddle.CPUPlace())
    batches = images((3, 9, 8), [2]) + images((3, 3, 40), [1])
    with paddle.static.scope_guard(paddle.static.Scope()):
        executor.run(startup)
        stock, twins = ir.clone(main)
        expected = [executor.run(stock, {"x": x}, [twins.look_up(output)])[0] for x in batches]
        fuse(main, None)
        assert stock_image_ops(main) == []
        for x, truth in zip(batches, expected, strict=True):
            np.testing.assert_allclose(executor.run(main, {"x": x}, [output])[0], truth, atol=1e-5)
        with pytest.raises(Exception, match="smaller than the convolution's kernel"):
            executor.run(main, {"x": np.zeros((1, 3, 1, 1), np.float32)}, [output])


def test_a_second_pass_finds_nothing():
    program = model(chain(conv(), norm(), nn.ReLU, pool()), (3, 6, 6), native=True).main
    once = str(program)
    fuse(program)
    assert str(program) == once


@pytest.mark.parametrize("in_order", [True, False])
def test_statistics_change_between_a_snapshot_and_its_restore(in_order):
    main = paddle.static.Program()
    startup = paddle.static.Program()
    with paddle.static.program_guard(main, startup):
        layer = norm()()
        snapshot = paddle.assign(layer._mean)
        output = layer(conv(7, 7)()(paddle.static.data("x", [-1, 7, 6, 6])) + 1)
        moved = paddle.assign(layer._mean)
        paddle.assign(snapshot, layer._mean)
    fuse(main, None)
    executor = paddle.static.Executor(paddle.CPUPlace())
    flag = "FLAGS_enable_pir_in_executor_trace_run"
    with paddle.static.scope_guard(paddle.static.Scope()), paddle.base.framework.flag_guard(flag, in_order):
        executor.run(startup)
        for x in images((7, 6, 6), [8] * 5):
            before, after, _ = executor.run(main, {"x": x}, [snapshot, moved, output])
            np.testing.assert_allclose(after, 0.1, atol=0.05)
            assert not before.any()
            assert not scope.read(layer._mean.name).any()
