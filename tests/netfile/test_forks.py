"""The layers of Caffe's master and forks, which have no recording, against their formulas."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fastdp.errors import InputError
from tests.netfile.cases import inputs, layer
from tests.netfile.test_graph import load

pytestmark = pytest.mark.usefixtures("in_empty_folder")
SHAPE = (2, 6, 7, 8)
CONVOLUTION = 'num_output: 6 kernel_size: 3 bias_term: false weight_filler { type: "xavier" }'


def norm(x, axes):
    return x / (x.square().sum(axes, keepdim=True) + 1e-10).sqrt()


def stretched(x, *size):
    """Linear along each axis, with the first and last pixels kept."""
    for axis, count in enumerate(size, 2):
        places = torch.linspace(0, x.shape[axis] - 1, count)
        shares = (1 - (places[:, None] - torch.arange(x.shape[axis])).abs()).relu()
        x = torch.tensordot(x, shares, ([axis], [1])).movedim(-1, axis)
    return x


# The type, its settings, and the top as a function of the bottom and the blobs.
FORMULAS = [
    ("Swish", "", lambda x: x / (1 + (-x).exp())),
    ("Swish", "beta: 2", lambda x: x / (1 + (-2 * x).exp())),
    ("Clip", "min: -0.5 max: 1", lambda x: F.hardtanh(x, -0.5, 1)),
    ("Pooling", "kernel_size: 3 stride: 2 round_mode: FLOOR", lambda x: F.max_pool2d(x, 3, 2)),
    (
        "Pooling",
        "pool: AVE kernel_size: 3 stride: 3 pad: 2 ceil_mode: false",
        lambda x: F.avg_pool2d(F.pad(x, [2] * 4), 3),
    ),
    ("Convolution", f"{CONVOLUTION} hole: 2", lambda x, w: F.conv2d(x, w, dilation=2)),
    (
        "Convolution",
        f"{CONVOLUTION} hole_h: 2 hole_w: 1",
        lambda x, w: F.conv2d(x, w, dilation=(2, 1)),
    ),
    ("Convolution", f"{CONVOLUTION} filter_stride: 3", lambda x, w: F.conv2d(x, w, dilation=3)),
    ("ConvolutionDepthwise", CONVOLUTION, lambda x, w: F.conv2d(x, w, groups=6)),
    ("Permute", "order: [0, 2]", lambda x: x.transpose(1, 2)),
    ("ShuffleChannel", "group: 2", lambda x: x[:, [0, 3, 1, 4, 2, 5]]),
    ("Normalize", "", lambda x, scale: norm(x, (1, 2, 3)) * scale),
    (
        "Normalize",
        'across_spatial: false channel_shared: false scale_filler { type: "uniform" }',
        lambda x, scale: norm(x, 1) * scale[:, None, None],
    ),
    ("Interp", "zoom_factor: 3", lambda x: stretched(x, 19, 22)),
    ("Interp", "shrink_factor: 2", lambda x: stretched(x, 4, 4)),
    (
        "Interp",
        "height: 3 width: 9 pad_beg: -1 pad_end: -2",
        lambda x: stretched(x[..., 1:-2, 1:-2], 3, 9),
    ),
]


def assert_same_with_gradients(ours, theirs, sources):
    diff = torch.randn(theirs.shape)
    torch.testing.assert_close(ours.cpu(), theirs)
    found = torch.autograd.grad(ours.cpu(), sources, diff)
    torch.testing.assert_close(
        found, torch.autograd.grad(theirs, sources, diff), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(("kind", "settings", "formula"), FORMULAS)
def test_a_layer_follows_its_formula(kind, settings, formula, mode):
    torch.manual_seed(0)
    net = load(inputs(x=SHAPE), layer(kind, "x", "y", settings)).to(mode)
    x, blobs = torch.randn(SHAPE, requires_grad=True), net.y.blobs
    expected = formula(x, *(blob.cpu() for blob in blobs))
    assert net.shapes()["y"] == expected.shape
    assert_same_with_gradients(net(x=x.to(mode)).outputs["y"], expected, [x, *blobs])


def test_in_place_clip_passes_every_gradient_as_in_caffe():
    with pytest.warns(UserWarning, match="works in place"):
        net = load(inputs(x=(3,)), layer("Clip", "x", "x", "min: 0 max: 6"))
    x = torch.tensor([-1.0, 1, 7], requires_grad=True)
    net(x=x).outputs["x"].sum().backward()
    assert x.grad.tolist() == [1, 1, 1]


def test_axpy(mode):
    net = load(inputs(a=(2, 6, 1, 1), x=SHAPE), layer("Axpy", "a x x", "y"))
    a, x = torch.randn(2, 6, 1, 1, requires_grad=True), torch.randn(SHAPE, requires_grad=True)
    assert_same_with_gradients(net(a=a.to(mode), x=x.to(mode)).outputs["y"], a * x + x, [a, x])


def test_dropout_without_scale_train_scales_in_tests():
    lines = inputs(x=(999,)), layer("Dropout", "x", "y", "dropout_ratio: 0.75 scale_train: false")
    assert load(*lines)(x=torch.ones(999)).outputs["y"].unique().tolist() == [0, 1]
    assert load(*lines, phase="TEST")(x=torch.ones(999)).outputs["y"].unique().tolist() == [0.25]


def roi_pooled(x, box, scale, bins):
    left, top, right, bottom = (int(side * scale + math.copysign(0.5, side)) for side in box[1:])

    def span(first, last, index, count):
        size = np.float32(max(last - first + 1, 1)) / np.float32(count)
        ends = math.floor(np.float32(index) * size), math.ceil(np.float32(index + 1) * size)
        return slice(*(max(first + end, 0) for end in ends))

    cells = [
        x[int(box[0]), :, span(top, bottom, row, bins[0]), span(left, right, column, bins[1])]
        for row, column in itertools.product(*map(range, bins))
    ]
    maxima = [c.flatten(1).max(1).values if c.numel() else torch.zeros(len(c)) for c in cells]
    return torch.stack(maxima, 1).view(-1, *bins)


def test_roi_pooling_with_boxes_that_overhang_or_are_empty(mode):
    settings = "pooled_h: 3 pooled_w: 2 spatial_scale: 0.5"
    net = load(inputs(x=SHAPE, boxes=(1, 5, 1, 1)), layer("ROIPooling", "x boxes", "y", settings))
    random = np.random.default_rng(0)
    boxes = np.column_stack(
        [np.arange(40) % 2, np.sort(random.integers(-7, 21, (40, 2, 2)), 1).reshape(40, 4)]
    )
    boxes[0, 1:] = 9, 9, 2, 2
    x = torch.randint(-9, 9, SHAPE).float().requires_grad_()  # with ties
    ours = net(x=x.to(mode), boxes=torch.from_numpy(boxes).float().to(mode)).outputs["y"]
    expected = torch.stack([roi_pooled(x, box, 0.5, (3, 2)) for box in boxes.tolist()])
    assert_same_with_gradients(ours, expected, [x])
    with pytest.raises(InputError, match="name one of the 2 images"):
        net(x=x, boxes=torch.tensor([[2.0, 0, 0, 1, 1]]))


@pytest.mark.parametrize("bottoms", ["x t", "x t inner", "x t inner outer"])
def test_smooth_l1_loss(bottoms, mode):
    given = {name: torch.rand(5, 8) for name in bottoms.split()}
    net = load(
        inputs(**dict.fromkeys(given, (1, 8))), layer("SmoothL1Loss", bottoms, "", "sigma: 3")
    )
    x = given["x"].requires_grad_()
    gap = ((x - given["t"]) * given.get("inner", 1)).abs()
    losses = torch.where(gap < 1 / 9, 4.5 * gap**2, gap - 0.5 / 9) * given.get("outer", 1)
    ours = net({name: tensor.to(mode) for name, tensor in given.items()}).loss
    assert_same_with_gradients(ours, losses.sum() / 5, [x])


@pytest.mark.parametrize(
    ("kind", "settings", "first_share", "correction"),
    [
        ("BN", "slope_filler { value: 2 } bias_filler { value: 3 } momentum: 0.75", 0.25, 0),
        (
            "BatchNorm",
            "scale_filler { value: 2 } bias_filler { value: 3 } moving_average_fraction: 0.75",
            1,
            1,
        ),
    ],
)
def test_a_forks_batch_norm_keeps_moving_averages(kind, settings, first_share, correction, mode):
    net = load(inputs(x=SHAPE), layer(kind, "x", "y", settings)).to(mode)
    names = ["weight", "bias", "mean", "variance"]
    order = names if kind == "BN" else [*names[2:], "correction", *names[:2]]
    assert [slot.name for slot in net.y.slots] == order
    mean = variance = torch.zeros(6)
    for share in (first_share, 0.25):
        x = torch.randn(SHAPE, requires_grad=True)
        expected = 2 * F.batch_norm(x, None, None, training=True) + 3
        assert_same_with_gradients(net(x=x.to(mode)).outputs["y"], expected, [x])
        mean = mean.lerp(x.detach().mean((0, 2, 3)), share)
        variance = variance.lerp(x.detach().var((0, 2, 3), correction=correction), share)
    tested = net.eval()(x=x.to(mode)).outputs["y"]
    assert_same_with_gradients(tested, 2 * F.batch_norm(x, mean, variance) + 3, [x])


def test_a_frozen_bn_neither_learns_nor_measures():
    net = load(
        inputs(x=SHAPE),
        layer(
            "BN", "x", "y", "frozen: true slope_filler { value: 2 } eps: 3", "param { lr_mult: 1 }"
        ),
    )
    x = torch.randn(SHAPE)
    torch.testing.assert_close(net(x=x).outputs["y"], x)
    assert not any(blob.requires_grad for blob in net.y.blobs) and not net.y.mean.any()
