"""Convolutions, pools, products, normalisations, regions and spectra, against ONNX Runtime."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from inferd.graph.errors import ModelError, OperandError, UnsupportedError
from support.onnx_graphs import ints
from support.onnx_layers import Fed, check, each, node, noise, pinned, reals, steps, uniform

LINE, IMAGE, VOLUME = Fed(noise(2, 4, 11)), Fed(noise(2, 4, 7, 10)), Fed(noise(2, 4, 5, 6, 7))


@each(
    node(
        "Conv",
        IMAGE,
        noise(6, 2, 3, 2),
        noise(6),
        group=2,
        pads=[1, 0, 2, 1],
        strides=[2, 1],
        dilations=[1, 2],
        opset=7,
    ),
    node("Conv", IMAGE, noise(8, 1, 2, 4), group=4, auto_pad="SAME_LOWER", kernel_shape=[2, 4], strides=[2, 3]),
    node("Conv", IMAGE, noise(3, 4, 1, 1), noise(3), pads=[2, 0, 0, 1]),
    node("Conv", LINE, noise(300, 4, 4), noise(300), auto_pad="SAME_UPPER", strides=[2]),
    node("Conv", VOLUME, noise(40, 2, 3, 3, 3), noise(40), group=2, pads=[1, 0, 1, 0, 1, 1], strides=[2, 1, 2]),
    node("Conv", VOLUME, noise(3, 4, 2, 1, 3), auto_pad="SAME_UPPER", strides=[2, 2, 1]),
    node("Conv", IMAGE, pinned(noise(4, 1, 3, 3)), group=4, accelerated=False),
    node(
        "ConvTranspose",
        IMAGE,
        noise(4, 3, 3, 2),
        noise(6),
        group=2,
        strides=[2, 3],
        pads=[1, 0, 0, 1],
        output_padding=[1, 2],
    ),
    node("ConvTranspose", IMAGE, noise(4, 2, 3, 4), noise(2), strides=[2, 2], auto_pad="SAME_UPPER"),
    node("ConvTranspose", IMAGE, noise(4, 2, 3, 1), strides=[2, 2], auto_pad="SAME_LOWER"),
    node("ConvTranspose", IMAGE, noise(4, 2, 4, 2), noise(2), strides=[2, 3], output_shape=[13, 30]),
    node("ConvTranspose", IMAGE, noise(4, 2, 4, 3), strides=[2, 2], output_shape=[13, 20], auto_pad="SAME_UPPER"),
    node("ConvTranspose", LINE, noise(4, 40, 16), noise(40), strides=[8], pads=[4, 4], opset=9),
    node("ConvTranspose", LINE, noise(4, 1, 3), group=4, dilations=[3]),
    node("ConvTranspose", VOLUME, noise(4, 2, 3, 2, 2), noise(2), strides=[2, 1, 2], pads=[1, 0, 1, 0, 1, 0]),
    node(
        "DeformConv",
        IMAGE,
        noise(6, 2, 3, 2),
        Fed(noise(2, 24, 4, 9, scale=2)),
        noise(6),
        Fed(noise(2, 12, 4, 9)),
        group=2,
        offset_group=2,
        pads=[1, 0, 1, 1],
        strides=[2, 1],
        dilations=[1, 2],
    ),
    node("Col2Im", Fed(noise(2, 12, 12)), ints(5, 7), ints(2, 3), pads=[1, 0, 0, 1], strides=[2, 1], dilations=[1, 2]),
)
def test_convolutions(case, tmp_path):
    check(case, tmp_path)


@each(
    node("MaxPool", IMAGE, kernel_shape=[3, 3], pads=[1, 0, 1, 2], strides=[2, 2], opset=7),
    node("MaxPool", IMAGE, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1, outputs=2),
    node("MaxPool", IMAGE, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1, auto_pad="VALID"),
    node("MaxPool", LINE, kernel_shape=[3], dilations=[2], pads=[2, 1], outputs=2),
    node(
        "MaxPool", VOLUME, kernel_shape=[2, 3, 2], strides=[2, 1, 2], auto_pad="SAME_LOWER", storage_order=1, outputs=2
    ),
    node("MaxPool", Fed(steps(np.int8, 2, 3, 6, 5)), kernel_shape=[2, 2], pads=[1, 1, 1, 1], outputs=2),
    node("MaxPool", Fed(steps(np.uint8, 2, 3, 4, 6, 5)), kernel_shape=[2, 2, 2]),
    *(
        node("AveragePool", x, kernel_shape=kernel, count_include_pad=counted, opset=opset, **window)
        for counted in (0, 1)
        for x, kernel, opset, window in [
            (IMAGE, [3, 3], 10, {"pads": [1, 1, 1, 1], "strides": [2, 2], "ceil_mode": 1}),
            (IMAGE, [2, 3], 19, {"strides": [2, 2], "ceil_mode": 1}),
            (IMAGE, [2, 3], 7, {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
            (LINE, [3], 19, {"dilations": [2], "pads": [2, 1]}),
            (VOLUME, [3, 1, 2], 11, {"pads": [1, 0, 0, 2, 0, 1]}),
        ]
    ),
    node("LpPool", IMAGE, kernel_shape=[2, 3], strides=[2, 2], pads=[0, 1, 0, 1], ceil_mode=1, p=3),
    node("LpPool", IMAGE, kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1, p=1),
    node("LpPool", LINE, kernel_shape=[4], auto_pad="SAME_LOWER", opset=11),
    node("GlobalAveragePool", VOLUME),
    node("GlobalMaxPool", LINE),
    node("GlobalLpPool", IMAGE, p=3),
    node(
        "MaxUnpool",
        Fed(noise(1, 2, 2, 1)),
        Fed(ints(1, 6, 8, 15).reshape(1, 2, 2, 1)),
        kernel_shape=[2, 2],
        strides=[2, 2],
    ),
)
def test_pools(case, tmp_path):
    check(case, tmp_path)


@each(
    node("MatMul", LINE, noise(11, 300), opset=7),
    node("MatMul", LINE, noise(11)),
    node("MatMul", noise(4), LINE),
    node("MatMul", Fed(noise(5)), Fed(noise(5))),
    node("MatMul", Fed(noise(3, 1, 5, 4)), LINE),
    node("MatMul", Fed(ints(2**40 + 1, 3)[None]), ints(5, 7)[:, None], tolerance=0, accelerated=False),
    node("Gemm", Fed(noise(4, 3)), noise(500, 4), noise(500), transA=1, transB=1, alpha=0.5, beta=2.0, opset=7),
    node("Gemm", Fed(noise(3, 4)), Fed(noise(4, 5)), Fed(noise(3, 1))),
    node("Gemm", Fed(noise(3, 4)), noise(4, 5), reals(np.nan), beta=0.0),
    node("Einsum", LINE, noise(300, 11), equation="bsd,od->bso"),
    node("Einsum", noise(5, 4), IMAGE, equation="oc, nchw -> nohw"),
    node("Einsum", IMAGE, IMAGE, equation="bhqd,bhkd->bhqk"),
    node("Einsum", IMAGE, Fed(noise(1, 4, 10, 3)), Fed(noise(3, 2)), equation="...ij,...jk,ka"),
    node("Einsum", Fed(noise(3, 2, 3)), Fed(noise(4)), equation="iji,k->ki"),
    node("Einsum", Fed(noise(3, 1)), Fed(noise(4, 5)), equation="ij,jk->ik"),
    node("Einsum", LINE, LINE, equation="abc,abc->"),
)
def test_products(case, tmp_path):
    check(case, tmp_path)


@each(
    node("BatchNormalization", IMAGE, noise(4), noise(4), noise(4), uniform(0, 2, 4), epsilon=0.1, opset=9),
    node(
        "BatchNormalization", LINE, noise(4, 11), noise(4, 11), noise(4, 11), uniform(1, 2, 4, 11), spatial=0, opset=7
    ),
    node(
        "BatchNormalization",
        LINE,
        noise(4),
        noise(4),
        noise(4),
        uniform(0, 2, 4),
        training_mode=1,
        momentum=0.7,
        outputs=3,
    ),
    node("BatchNormalization", IMAGE, *uniform(1, 2, 4, 4), outputs=5, opset=9),
    node("InstanceNormalization", VOLUME, noise(4), noise(4), epsilon=0.1, opset=7),
    node("GroupNormalization", IMAGE, noise(4), noise(4), num_groups=2),
    node("LayerNormalization", IMAGE, noise(7, 10), noise(7, 10), axis=-2, outputs=3),
    node("LayerNormalization", LINE, noise(11), opset=14),
    node("RMSNormalization", LINE, noise(4, 11), axis=1, epsilon=0.1, opset=23),
    node("SimplifiedLayerNormalization", LINE, noise(11), opset=14, outputs=2),
    node("LpNormalization", Fed(noise(3, 4) * reals(1, 0, 1)[:, None])),
    node("LpNormalization", IMAGE, axis=1, p=1),
    node("LRN", IMAGE, size=3, alpha=0.5, beta=0.6, bias=2.0),
)
def test_normalizations(case, tmp_path):
    check(case, tmp_path)


def test_group_norm_had_a_scale_for_each_group(tmp_path):
    case = node("GroupNormalization", IMAGE, scale := noise(2), shift := noise(2), num_groups=2, opset=18)
    rows = IMAGE.value.reshape(2, 2, -1)
    rows = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)
    check(case, tmp_path, [(rows * scale[:, None] + shift[:, None]).reshape(IMAGE.value.shape)])


REGIONS = np.float32(
    [[0, 0, 9, 6], [2.3, 1.1, 17, 4.2], [-5, -4, 3, 30], [4, 4, 4, 4], [7, 2, 8.5, 13], [40, 40, 50, 50]]
)
IMAGES = ints(0, 1, 1, 0, 1, 0)


@each(
    node("RoiAlign", IMAGE, Fed(REGIONS), Fed(IMAGES), output_height=3, output_width=2, spatial_scale=0.5),
    node("RoiAlign", IMAGE, Fed(REGIONS), Fed(IMAGES), output_height=2, output_width=2, sampling_ratio=2, opset=10),
    node("RoiAlign", IMAGE, Fed(REGIONS), Fed(IMAGES), output_height=2, output_width=3, mode="max"),
    node("RoiAlign", IMAGE, Fed(REGIONS[:0]), Fed(IMAGES[:0]), output_height=2, output_width=3),
    node("MaxRoiPool", IMAGE, Fed(np.float32(np.c_[IMAGES, REGIONS])), pooled_shape=[2, 3], spatial_scale=0.5),
    node("NonMaxSuppression", Fed(uniform(0, 9, 2, 40, 4)), Fed(noise(2, 3, 40)), ints(9), reals(0.2), reals(0.1)),
    node(
        "NonMaxSuppression",
        Fed(uniform(1, 9, 1, 40, 4)),
        Fed(noise(1, 2, 40)),
        pinned(ints(99)),
        pinned(reals(0.3)),
        center_point_box=1,
    ),
    node("NonMaxSuppression", Fed(uniform(1, 9, 1, 5, 4)), Fed(noise(1, 2, 5))),
)
def test_regions(case, tmp_path):
    check(case, tmp_path)


@each(
    node("DFT", Fed(noise(2, 10, 3, 1)), np.int64(16), onesided=1, opset=17),
    node("DFT", Fed(noise(2, 3, 10, 2)), np.int64(7), inverse=1),
    node("DFT", Fed(noise(2, 5, 4, 2)), None, pinned(np.int64(-3))),
    node("DFT", Fed(noise(2, 5, 2)), inverse=1, onesided=1),
    node("DFT", Fed(noise(2, 5, 2)), np.int64(9), inverse=1, onesided=1),
    node("STFT", Fed(noise(2, 70, 1)), np.int64(6), noise(16)),
    node("STFT", Fed(noise(2, 41, 2)), np.int64(6), None, np.int64(9), onesided=0),
    node("STFT", Fed(noise(2, 40, 2)), np.int64(5), None, np.int64(9), onesided=0),
    node("MelWeightMatrix", *map(pinned, [*ints(40, 400, 16000), *reals(20, 7600)])),
)
def test_spectra(case, tmp_path):
    check(case, tmp_path)


@each(
    node("Gemm", Fed(noise(2, 3, 4)), noise(5, 3), noise(5), transA=1, transB=1, opset=29),
    node("LRN", IMAGE, size=4, alpha=0.5),
)
def test_what_only_onnx_itself_runs(case, tmp_path):
    check(case, tmp_path, ReferenceEvaluator(case.model()).run(None, case.inputs))


@pytest.mark.parametrize(
    ("case", "feature"),
    [
        (node("Conv", IMAGE, noise(2, 4, 1, 1), auto_pad="SAME"), "auto_pad"),
        (node("AveragePool", LINE, kernel_shape=[2], dilations=[2], ceil_mode=1, count_include_pad=1), "ceil_mode"),
        (node("LayerNormalization", LINE, noise(11), stash_type=16), "stash_type bfloat16"),
        (node("LpNormalization", LINE, p=3), "p = 3"),
    ],
    ids=str,
)
def test_refusals(case, feature, tmp_path):
    with pytest.raises(UnsupportedError, match=feature):
        case.load(tmp_path, with_free_dimensions=True)


@each(
    node("RoiAlign", IMAGE, Fed(REGIONS), Fed(IMAGES - 1)),
    node("MaxUnpool", Fed(noise(1, 1, 1)), Fed(ints(-1).reshape(1, 1, 1)), kernel_shape=[2]),
    node("Conv", IMAGE, Fed(noise(2, 3, 1, 1))),
    node("Conv", IMAGE, Fed(noise(3, 2, 1, 1)), group=2),
    node("Conv", IMAGE, Fed(noise(2, 4, 8, 1))),
    node("Conv", IMAGE, Fed(noise(2, 4, 1, 1)), Fed(noise(1))),
    node("ConvTranspose", IMAGE, Fed(noise(2, 4, 1, 1))),
    node("GlobalAveragePool", Fed(noise(1, 2, 0, 3))),
    node("Crop", IMAGE, border=[0, 4, 0, 4], opset=7),
    node("ImageScaler", Fed(noise(1, 1, 2, 2)), bias=[1.0, 2.0, 3.0], opset=7),
    node("Einsum", Fed(noise(2, 3)), equation="ii->i"),
    node("Einsum", Fed(noise(2, 3)), Fed(noise(4, 2)), equation="ij,jk"),
    node("DFT", Fed(noise(2, 4, 3))),
    node("DFT", Fed(noise(2, 4, 2)), onesided=1),
    node("STFT", Fed(noise(1, 8, 1)), np.int64(2), noise(16)),
    node("DeformConv", IMAGE, noise(2, 4, 1, 1), Fed(noise(2, 2, 10, 7))),
    node("Gemm", Fed(noise(1, 4)), noise(4, 5), noise(3, 5)),
)
def test_operands_that_do_not_fit_are_the_requests_fault(case, tmp_path):
    executor = case.load(tmp_path, with_free_dimensions=True)
    with pytest.raises(OperandError):
        executor.run("forward", [*case.inputs.values()])


@each(
    node("Conv", LINE, noise(2, 4, 1), strides=[2**62]),
    node("MaxPool", LINE, kernel_shape=[2**62], auto_pad="SAME_UPPER"),
    node("LRN", IMAGE, size=2**62),
    node("GridSample", Fed(noise()), Fed(noise())),
    node("Einsum", LINE, equation="ab...cd"),
    node("Einsum", LINE, equation="abc->aa"),
    node("InstanceNormalization", IMAGE, noise(2), noise(2)),
)
def test_damaged_nodes(case, tmp_path):
    with pytest.raises(ModelError, match=f"invalid model: {case}"):
        case.load(tmp_path)
