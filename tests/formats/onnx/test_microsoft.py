"""The fused operators and the attention of `com.microsoft`, against ONNX Runtime."""

import numpy as np
import pytest

from inferd.graph.errors import ModelError, OperandError, UnsupportedError
from support.onnx_graphs import ints
from support.onnx_layers import Fed, check, each, microsoft, noise, pinned, seven_bits, steps, uniform

HEADS, WIDTH = 4, 16
FEATURES = HEADS * WIDTH
MASK = np.int32([[1, 1, 1, 1, 1], [0, 1, 1, 0, 0]])


def tokens(count=5, features=FEATURES, batch=2):
    return Fed(noise(batch, count, features), free=(0, 1))


def heads(count, number=HEADS, batch=2):
    return Fed(noise(batch, number, count, WIDTH), free=(0, 2))


@each(
    microsoft("Gelu", tokens()),
    microsoft("BiasGelu", tokens(), noise(FEATURES)),
    microsoft("FastGelu", tokens(), noise(FEATURES)),
    microsoft("QuickGelu", tokens()),
    microsoft("QuickGelu", tokens(), alpha=1.0),
    microsoft("FusedMatMul", tokens(), tokens(3), transB=1, alpha=0.3),
    microsoft("FusedMatMul", Fed(noise(4, 2, 3, 5)), Fed(noise(4, 2, 3, 6)), transA=1, transBatchA=1, transBatchB=1),
    microsoft(
        "FusedGemm", Fed(noise(3, 4)), noise(5, 4), noise(5), transB=1, activation="LeakyRelu", activation_alpha=0.2
    ),
    microsoft("FusedConv", heads(5), noise(3, 4, 3, 3), noise(3), activation="Clip", activation_params=[-1.0, 6.0]),
    microsoft(
        "FusedConv", heads(5), noise(4, 4, 1, 1), None, heads(5), activation="HardSigmoid", activation_params=[0.1, 0.4]
    ),
    microsoft("SkipLayerNormalization", tokens(), tokens(batch=1), *noise(3, FEATURES), outputs=[0, 3]),
    microsoft("SkipLayerNormalization", tokens(), tokens(), noise(FEATURES), epsilon=0.1),
    microsoft("SkipSimplifiedLayerNormalization", tokens(), tokens(), *noise(2, FEATURES), outputs=[0, 3], epsilon=0.1),
    microsoft(
        "EmbedLayerNormalization",
        Fed(MASK * 6),
        Fed(MASK),
        noise(9, 8),
        noise(7, 8),
        noise(2, 8),
        *noise(2, 8),
        Fed(MASK),
        outputs=3,
    ),
    microsoft(
        "EmbedLayerNormalization",
        Fed(MASK * 6),
        None,
        noise(9, 8),
        noise(7, 8),
        None,
        *noise(2, 8),
        None,
        Fed(MASK[1:] * 3),
        outputs=2,
    ),
    microsoft(
        "QEmbedLayerNormalization",
        Fed(MASK * 6),
        Fed(MASK),
        *(steps(np.uint8, *shape) for shape in ((9, 8), (7, 8), (2, 8), (8,), (8,))),
        Fed(MASK),
        *uniform(0.01, 0.02, 5),
        *steps(np.uint8, 5),
        outputs=2,
    ),
    *(
        microsoft(
            "MatMulBnb4",
            tokens(features=23),
            steps(np.uint8, 58),
            uniform(1, 2, 8),
            K=23,
            N=5,
            block_size=16,
            quant_type=kind,
        )
        for kind in (0, 1)
    ),
)
def test_fused(case, tmp_path):
    check(case, tmp_path)


def attention(*rest, columns=3 * FEATURES, **settings):
    weights = noise(FEATURES, columns, scale=0.1), noise(columns)
    return microsoft("Attention", tokens(), *weights, *rest, num_heads=HEADS, **settings)


def multi_head(*operands, **settings):
    return microsoft("MultiHeadAttention", *operands, num_heads=HEADS, **settings)


@each(
    attention(),
    attention(Fed(MASK), mask_filter_value=-3.0, scale=0.4),
    attention(Fed(np.int32([5, 2])), None, Fed(noise(1, HEADS, 5, 5))),
    attention(Fed(np.int32([5, 4, 2, 1]))),
    attention(Fed(np.int32(noise(2, 5, 5) > -1)), columns=96, qkv_hidden_sizes=[24, 24, 48]),
    attention(Fed(np.c_[MASK[:, :3], MASK]), Fed(noise(2, 2, HEADS, 3, WIDTH)), unidirectional=1, outputs=2),
    microsoft(
        "QAttention",
        Fed(steps(np.uint8, 2, 5, 32)),
        seven_bits(32, 96),
        noise(96),
        pinned(np.float32(0.01)),
        uniform(0.002, 0.004, 96),
        Fed(MASK),
        pinned(np.uint8(120)),
        np.zeros(96, np.int8),
        num_heads=HEADS,
    ),
    multi_head(tokens(3), tokens(), tokens(features=32), noise(2 * FEATURES + 32), Fed(MASK)),
    multi_head(tokens(3), heads(5), heads(5), noise(3 * FEATURES), Fed(np.int32([5, 2]))),
    multi_head(tokens(3), tokens(), tokens(), unidirectional=1),
    multi_head(tokens(1), tokens(), tokens(), unidirectional=1),
    multi_head(
        tokens(2),
        tokens(2),
        tokens(2),
        None,
        None,
        Fed(noise(2, 1, 2, 5)),
        heads(3),
        heads(3),
        unidirectional=1,
        outputs=3,
    ),
)
def test_attention(case, tmp_path):
    check(case, tmp_path)


def grouped(count, lengths, past=None, rest=(), is_packed=False, **settings):
    """`lengths` count the past and the new tokens of each entry; `past` is the size of the cache."""
    batch = len(lengths)
    parts = [tokens(count, features, batch) for features in ([128] if is_packed else [FEATURES, 32, 32])]
    cache = [None if past is None else heads(past, 2, batch) for _ in "kv"]
    sizes = Fed(np.int32(lengths) - 1), pinned(np.int32(max(lengths)))
    operands = *parts, *[None] * 2 * is_packed, *cache, *sizes, *rest
    return microsoft("GroupQueryAttention", *operands, num_heads=HEADS, kv_num_heads=2, outputs=3, **settings)


@each(
    microsoft("RotaryEmbedding", tokens(), Fed(np.int64(MASK * 3)), *noise(2, 9, 8)),
    microsoft("RotaryEmbedding", heads(5), pinned(ints(2)), *noise(2, 9, 8), interleaved=1),
    microsoft("RotaryEmbedding", tokens(), pinned(ints(0)), *noise(2, 9, 3), num_heads=HEADS, rotary_embedding_dim=6),
    grouped(5, [5, 5]),
    grouped(5, [5, 3], past=0, rest=noise(2, 9, 8), do_rotary=1),
    grouped(1, [6, 3], past=5, rest=noise(2, 9, 8), do_rotary=1, rotary_interleaved=1, is_packed=True),
    grouped(3, [7], past=4, local_window_size=2, softcap=1.5, scale=0.5),
    grouped(1, [4, 2], past=8),
    grouped(3, [7], past=4, causal=0),
    grouped(2, [6], past=4, rest=[*noise(2, 9, 8), Fed(ints([7, 1])), Fed(noise(1, 1, 2, 6))], do_rotary=1),
    grouped(3, [3], rest=[*noise(2, 9, 8), Fed(ints([2, 7, 1]))], do_rotary=1),
)
def test_decoders(case, tmp_path):
    check(case, tmp_path)


@pytest.mark.parametrize(
    ("case", "feature"),
    [
        (attention(do_rotary=1), "do_rotary"),
        (attention(Fed(np.ones((2, 1, 5, 5), np.int32))), "mask of rank 4"),
        (multi_head(Fed(noise(2, 5, HEADS, 3, WIDTH))), "packed inputs"),
        (grouped(2, [2], smooth_softmax=1), "smooth_softmax"),
        (grouped(2, [2], rest=[None] * 4 + [noise(HEADS)]), "input 11"),
    ],
    ids=str,
)
def test_refusals(case, feature, tmp_path):
    with pytest.raises(UnsupportedError, match=feature):
        case.load(tmp_path)


@each(grouped(1, [6], past=2), attention(Fed(np.int32([1, 2, 3]))))
def test_lengths_that_do_not_fit_are_the_requests_fault(case, tmp_path):
    executor = case.load(tmp_path, with_free_dimensions=True)
    with pytest.raises(OperandError):
        executor.run("forward", [*case.inputs.values()])


def test_a_flag_that_runtimes_read_differently_is_an_error(tmp_path):
    with pytest.raises(ModelError, match="unidirectional must be 0 or 1"):
        attention(unidirectional=2).load(tmp_path)
