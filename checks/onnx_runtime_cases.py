"""Small models with ONNX Runtime's results: its own operators, older opsets, and forms that rewrites replace."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

Case = tuple[str, onnx.ModelProto, list[Any], list[Any], float, float]
rng = np.random.default_rng(0)


class Stored:
    """An input that the file holds."""

    def __init__(self, array: Any) -> None:
        self.array = np.asarray(array)


def floats(*shape: int) -> Any:
    return rng.standard_normal(shape).astype(np.float32)


def weights(*shape: int) -> Stored:
    return Stored(floats(*shape) / 4)


def codes(dtype: Any, *shape: int) -> Any:
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def f32(*values: float) -> Any:
    return np.array(values, np.float32).squeeze()


def i32(values: Any) -> Any:
    return np.array(values, np.int32)


def case(name: str, model: onnx.ModelProto, feeds: dict[str, Any], atol: float = 2e-5) -> Case:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    outputs = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    return name, model, list(feeds.values()), outputs, 1e-4, atol


numbers = itertools.count()


def node(
    op: str, inputs: list[Any], opset: int = 21, outputs: str = "y", atol: float = 2e-5, **attributes: Any
) -> Case:
    """One node. `ms.` starts an operator of com.microsoft, and `_` stands for an output that is left out."""
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    pairs = list(zip(names, inputs, strict=True))
    feeds = {name: np.asarray(value) for name, value in pairs if name and not isinstance(value, Stored)}
    results = [letter.strip("_") for letter in outputs]
    domain = "com.microsoft" if op.startswith("ms.") else ""
    graph = helper.make_graph(
        [helper.make_node(op.removeprefix("ms."), names, results, domain=domain, **attributes)],
        op,
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [numpy_helper.from_array(value.array, name) for name, value in pairs if isinstance(value, Stored)],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return case(
        f"{op}_{opset}_{next(numbers)}", helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds, atol
    )


def text(name: str, body: str, opset: int = 17, **feeds: Any) -> Case:
    """A graph in ONNX's text form, from its inputs to `y`."""
    kinds = {"float32": "float", "int64": "int64", "bool": "bool"}
    inputs = ", ".join(f"{kinds[x.dtype.name]}{list(x.shape) or ''} {n}" for n, x in feeds.items())
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g ({inputs}) => (y) {{ {body} }}')
    return case(f"{name}_{next(numbers)}", model, feeds)


def opsets() -> Iterator[Case]:
    """Operators at each opset where their meaning or defaults changed."""
    x, image = floats(2, 3, 4), floats(2, 4, 5, 6)
    for op, opset in itertools.product(["Softmax", "LogSoftmax", "Hardmax"], [7, 11, 13]):
        yield node(op, [x], opset)
        yield node(op, [x], opset, axis=0)
    yield node("Clip", [x], 7, min=-0.5)
    yield node("Clip", [x, None, f32(0.5)], 11)
    yield node("Pad", [x], 7, pads=[0, 1, 2, 0, -1, 1], value=3.0)
    for mode in ["constant", "reflect", "edge", "wrap"]:
        yield node("Pad", [x, Stored([0, 1, 2, 0, 2, 1])], 19, mode=mode)
    yield node("Slice", [x], 9, starts=[1, -3], ends=[9, -1], axes=[0, 2])
    yield node("Split", [x], 11, "ab", axis=2, split=[1, 3])
    yield node("Split", [x], 13, "ab", axis=2)
    yield node("Split", [x], 18, "ab", axis=1, num_outputs=2)
    yield node("Squeeze", [x[:1, :1]], 11, axes=[1])
    yield node("Squeeze", [x[:1, :1]], 13)
    yield node("Unsqueeze", [x], 11, axes=[-1, 0])
    yield node("TopK", [x], 9, "ab", k=2)
    yield node("TopK", [x, Stored([2])], 10, "ab", axis=1)
    yield node("Dropout", [x], 7)
    yield node("Reshape", [x, Stored([0, -1])], 7)
    yield node("Shape", [x], 15, start=-2)
    yield node("OneHot", [np.array([0, 2, 5]), Stored(3), Stored(f32(1, 7))], 9)
    for op, opset in [("ReduceSum", 11), ("ReduceMean", 13), ("ReduceMax", 17), ("ReduceL2", 11)]:
        yield node(op, [x], opset, axes=[0, -1], keepdims=0)
    yield node("ReduceSum", [x], 13, noop_with_empty_axes=1)
    yield node("ReduceMean", [i32([[1, 2], [-3, -4]]), Stored([1])], 18)
    yield node("BatchNormalization", [x, *(Stored(abs(floats(3, 4))) for _ in range(4))], 7, spatial=0)
    yield node("GroupNormalization", [image, weights(4), weights(4)], 21, num_groups=2)
    scales = Stored(f32(1, 1, 2, 1.5))
    for mode in ["nearest", "linear"]:
        yield node("Upsample", [image], 7, mode=mode, scales=[1.0, 1.0, 2.0, 3.0])
        yield node("Upsample", [image, scales], 9, mode=mode)
        yield node("Resize", [image, scales], 10, mode=mode)
        yield node("Resize", [image, Stored(f32(1, 1, 0.6, 0.7))], 10, mode=mode)
        yield node("Resize", [image, Stored(f32()), scales], 11, mode=mode)
        yield node("Resize", [image, None, Stored(f32(1, 1, 0.6, 0.7))], 13, mode=mode)
    regions = [image, f32(0, 0, 4, 3, 1, 2, 9, 4).reshape(2, 4), np.array([1, 0])]
    for opset in [10, 16]:
        yield node("RoiAlign", regions, opset, output_height=2, output_width=2)
    yield node("GridSample", [image, floats(2, 3, 3, 2)], 16, mode="bicubic", padding_mode="reflection")
    yield node("DFT", [floats(2, 6, 5, 1)], 17)
    yield node("DFT", [floats(2, 6, 5, 2)], 20)
    # A silent frame of a vocoder, which divides the parts of a spectrum that is zero but for rounding.
    body = """step = Constant<value_int=5>() w = Constant<value_floats=%s>() s = STFT(x, step, w)
        re, im = Split<axis=3>(s) d = Div(im, re) y = IsNaN(d)"""
    hann = (0.5 - 0.5 * np.cos(np.arange(20) * np.pi / 10)).astype(np.float32)
    yield text("silence", body % hann.tolist(), x=np.full((1, 400, 1), np.tanh(-0.02945026), np.float32))
    yield node("HammingWindow", [np.array(9)], 17)
    yield node("ConvTranspose", [image, weights(4, 2, 3, 3)], 11, strides=[2, 2], output_shape=[10, 12])
    window: dict[str, Any] = {"kernel_shape": [5] * 3, "strides": [3] * 3, "dilations": [2] * 3, "ceil_mode": 1}
    yield node("AveragePool", [floats(1, 1, 32, 32, 32)], count_include_pad=1, **window)
    yield node("Det", [floats(3, 5, 5)])
    yield node("Mod", [i32([7, -7, 7, -7]), i32([2, 2, -2, -2])], fmod=1)
    for op in ["Atan", "Asinh", "Sinh", "Cosh"]:
        yield node(op, [f32(0, 1e-6, -0.3, 1, -7, 80)], atol=0)


def recurrent() -> Iterator[Case]:
    for (op, gates), direction in itertools.product(
        [("RNN", 1), ("GRU", 3), ("LSTM", 4)], ["reverse", "bidirectional"]
    ):
        sides, outputs = 1 + (direction == "bidirectional"), "abc" if op == "LSTM" else "ab"
        inputs = [
            floats(5, 3, 4),
            weights(sides, gates * 6, 4),
            weights(sides, gates * 6, 6),
            weights(sides, gates * 12),
        ]
        yield node(op, inputs, 14, outputs, hidden_size=6, direction=direction)
        inputs += [i32([5, 2, 3]), floats(sides, 3, 6)]
        yield node(op, inputs, 14, outputs, hidden_size=6, direction=direction, clip=0.7)
    inputs = [floats(5, 3, 4), weights(1, 18, 4), weights(1, 18, 6), weights(1, 36)]
    chosen = {"activations": ["HardSigmoid", "LeakyRelu"], "activation_alpha": [0.3, 0.1], "activation_beta": [0.4]}
    yield node("GRU", inputs, 14, "ab", hidden_size=6, linear_before_reset=1, **chosen)  # type: ignore[arg-type]


def quantised() -> Iterator[Case]:
    # Signed weights stay within 7 bits, past which ONNX Runtime saturates on processors without VNNI.
    a, b, zero, scale = codes(np.uint8, 2, 3, 600), Stored(codes(np.int8, 600, 5) // 2), np.uint8(120), f32(0.01)
    scales, zeros = Stored(abs(floats(5)) / 100), Stored(codes(np.int8, 5) // 16)
    yield node("MatMulInteger", [a, Stored(codes(np.uint8, 600, 5)), zero, np.uint8(3)])
    yield node("ConvInteger", [codes(np.uint8, 1, 64, 5, 5), Stored(codes(np.uint8, 4, 64, 3, 3)), zero], pads=[1] * 4)
    image, filters = codes(np.uint8, 1, 64, 9, 9), Stored(codes(np.int8, 16, 64, 3, 3) // 2)
    channels = [Stored(abs(floats(16)) / 100), Stored(np.zeros(16, np.int8)), f32(0.3), zero, Stored(i32(range(16)))]
    yield node("QLinearConv", [image, scale, zero, filters, *channels], atol=1, pads=[1] * 4)
    body = "q, s, z = DynamicQuantizeLinear(x) k, t, u = DynamicQuantizeLinear(w) "
    body += "c = ConvInteger<strides=[2,1]>(q, k, z, u) f = Cast<to=1>(c) g = Mul(f, s) y = Mul(g, t)"
    yield text("dynamic", body, x=floats(1, 3, 6, 6), w=floats(4, 3, 3, 3))
    yield node("ms.MatMulIntegerToFloat", [a, b, scale, scales, zero, zeros, weights(5)])
    yield node("ms.DynamicQuantizeMatMul", [floats(3, 600), b, scales, zeros, weights(5)])
    yield node("ms.QGemm", [a[0], scale, zero, b, scales, zeros, Stored(i32(range(5)))], alpha=0.5)
    coded, out = [a[:, :, :9], scale, zero], [f32(0.02), np.uint8(100)]
    for op in ["ms.QLinearAdd", "ms.QLinearMul"]:
        yield node(op, [*coded, a[0, 0, 9:18], f32(0.007), zero, *out], atol=1)
    for op in ["ms.QLinearSigmoid", "ms.QLinearLeakyRelu", "ms.QLinearGlobalAveragePool"]:
        yield node(op, [*coded, *out], atol=1)
    yield node("ms.QLinearConcat", [*out, *coded, *coded], atol=1, axis=1)
    yield node("ms.QuantizeLinear", [floats(4, 5), scale, zero])
    yield node("ms.DequantizeLinear", coded)
    for bits, depth, has_zeros in itertools.product([4, 8], [96, 80], [False, True]):
        packed = [Stored(codes(np.uint8, 5, 3, 4 * bits)), Stored(abs(floats(5, 3)) / (1 << bits))]
        points = Stored(codes(np.uint8, 5, (3 * bits + 7) // 8)) if has_zeros else None
        sizes = {"K": depth, "N": 5, "bits": bits, "block_size": 32}
        yield node("ms.MatMulNBits", [floats(2, 3, depth), *packed, points, None, weights(5)], **sizes)  # type: ignore[arg-type]
        # Each runtime rounds the activations to 8 bits in its own way.
        yield node("ms.MatMulNBits", [floats(2, 3, depth), *packed, points], atol=0.1, accuracy_level=4, **sizes)  # type: ignore[arg-type]
    table = [Stored(codes(np.uint8, 7, 32)), np.array([[6, 0, 3]]), weights(7, 4)]
    yield node("ms.GatherBlockQuantized", table, block_size=16)
    yield node("ms.GatherBlockQuantized", [*table, Stored(codes(np.uint8, 7, 2))], block_size=16)
    nibbles = Stored((codes(np.int8, 7, 64) >> 4).astype(helper.tensor_dtype_to_np_dtype(TensorProto.INT4)))
    yield node("ms.GatherBlockQuantized", [nibbles, *table[1:]], block_size=16)
    yield node("DequantizeLinear", [nibbles, abs(floats(7, 4))], block_size=16)


def transformers() -> Iterator[Case]:
    x, mask, ids = floats(2, 5, 32), i32([[1] * 5, [1, 1, 1, 0, 0]]), i32(rng.integers(0, 2, (2, 5)))
    for op in ["ms.Gelu", "ms.FastGelu", "ms.QuickGelu"]:
        yield node(op, [x])
    for op in ["ms.BiasGelu", "ms.FastGelu"]:
        yield node(op, [x, weights(32)])
    yield node("ms.FusedMatMul", [x, floats(2, 5, 32)], transB=1, alpha=0.3)
    yield node("ms.FusedConv", [floats(1, 2, 5, 5), weights(3, 2, 3, 3), weights(3)], activation="Relu")
    yield node("SimplifiedLayerNormalization", [x, weights(32)], epsilon=1e-3)
    yield node("ms.SkipLayerNormalization", [x, floats(2, 5, 32), *(weights(32) for _ in range(3))], outputs="y__s")
    yield node("ms.SkipSimplifiedLayerNormalization", [x, floats(2, 5, 32), weights(32)], outputs="y__s")
    tables = [weights(9, 32), weights(8, 32), weights(2, 32), weights(32), weights(32)]
    yield node("ms.EmbedLayerNormalization", [ids * 7, ids, *tables, mask], outputs="ym")
    projection, past = [x, weights(32, 96), weights(96)], floats(2, 2, 2, 3, 16)
    for given in [None, mask, i32([5, 3]), i32([5, 4, 0, 1])]:
        yield node("ms.Attention", [*projection, given], num_heads=2)
    yield node("ms.Attention", [*projection, None, past], outputs="yp", num_heads=2, unidirectional=1)
    qkv = [x, floats(2, 5, 32), floats(2, 5, 32)]
    yield node("ms.MultiHeadAttention", [*qkv, weights(96), mask, floats(1, 2, 5, 5)], num_heads=2)
    yield node("ms.MultiHeadAttention", [*qkv, None, None, None, *past], outputs="ykv", num_heads=2, unidirectional=1)
    angles = [Stored(f(floats(12, 8) * 0 + np.arange(96).reshape(12, 8)).astype(np.float32)) for f in (np.cos, np.sin)]
    for interleaved in [0, 1]:
        yield node("ms.RotaryEmbedding", [x, np.array([3]), *angles], interleaved=interleaved)
        yield node("ms.RotaryEmbedding", [floats(2, 2, 5, 16), ids.astype(np.int64), *angles], interleaved=interleaved)
    for (batch, new, old), window in itertools.product([(2, 5, 0), (2, 1, 6), (1, 3, 4)], [-1, 2]):
        fresh = [floats(batch, new, 64), floats(batch, new, 32), floats(batch, new, 32)]
        cache = [*floats(2, batch, 2, old, 16), i32([old + new - 1] * batch), i32(old + new), *angles]
        heads: dict[str, Any] = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": window}
        yield node("ms.GroupQueryAttention", fresh + cache, outputs="ykv", **heads)
        yield node("ms.GroupQueryAttention", [np.concatenate(fresh, -1), None, None, *cache], outputs="ykv", **heads)


def decomposed() -> Iterator[Case]:
    """What the rewrites match, with shapes that their fast forms take and with shapes that they do not."""
    constants = "two = Constant<value_float=2.0>() e = Constant<value_float=0.001>() ws = Shape(w) "
    constants += "k = ConstantOfShape<value=float[1]{0.7}>(ws) "
    for axes, shape in itertools.product([[-1], [1], [0, 2]], [(4,), (3, 1), (2, 1, 1, 4)]):
        spread = f"p = Pow(d, two) v = ReduceMean<axes={axes}>(p) s = Add(v, e) r = Sqrt(s) n = Div(d, r) "
        for start in [f"m = ReduceMean<axes={axes}>(x) d = Sub(x, m) ", "d = Neg(x) "]:
            body = constants + start + spread + "t = Mul(k, n) y = Add(t, k)"
            yield text("norm", body, x=floats(2, 3, 4), w=floats(*shape))
    scores = "c = Constant<value_float=3.0>() a = Mul(q, c) p = MatMul(a, k) d = Div(p, c) s = Add(m, d) "
    shapes = [((2, 3), (2, 3), (2, 1, 1, 6)), ((2,), (2,), (5, 6)), ((2, 3), (2, 1), (6,)), ((), (), (4, 5, 6))]
    for (left, right, mask), (axis, opset) in itertools.product(shapes, [(-1, 13), (-2, 13), (1, 11)]):
        feeds = {"q": floats(*left, 5, 8), "k": floats(*right, 8, 6), "v": floats(*right, 6, 7), "m": floats(*mask)}
        yield text("attention", scores + f"w = Softmax<axis={axis}>(s) y = MatMul(w, v)", opset, **feeds)
    # Left padding hides every key from the first queries, by adding the lowest f32.
    lowest = np.where(np.tri(96) * (np.arange(96) > 9) > 0, 0, np.finfo(np.float32).min).astype(np.float32)
    feeds = {"q": floats(1, 2, 96, 32), "k": floats(1, 2, 32, 96), "v": floats(1, 2, 96, 32), "m": lowest}
    yield text("attention", scores + "w = Softmax(s) y = MatMul(w, v)", 13, **feeds)
    body = """one = Constant<value_float=1.0>() go = Constant<value=bool{1}>()
        last, y = Loop(n, go, x) <body = b (int64 i, bool c, float[3] s) => (bool more, float[3] t, float[3] u) {
            h = Sin(s) t = Add(h, one) u = Mul(t, x) more = Identity(c) }>"""
    for rounds in [1, 1500]:
        yield text("loop", body, n=np.array(rounds), x=floats(3))


def runtime_cases() -> Iterator[Case]:
    return itertools.chain(opsets(), recurrent(), quantised(), transformers(), decomposed())
