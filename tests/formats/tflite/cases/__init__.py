"""One list of cases for every driver. Each module adds those of one family of operators."""

from importlib import import_module
from pkgutil import iter_modules

import numpy as np

from formats.tflite.comparing import Case
from formats.tflite.network import Net, Spec, constant

CASES = {}
SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4
#: Scales and zero points under which random integers are real numbers of about -3 to 3.
QPARAMS = {"int8": (0.023, -7), "uint8": (0.023, 121), "int16": (1e-4, 0)}
KINDS = ("float32", *QPARAMS)


def tensor(dtype, *shape, **fields):
    """Plain."""
    return Spec(dtype, shape, **fields)


def real(*shape, **fields):
    return Spec("float32", shape, **fields)


def of_kind(kind, *shape, wider=1.0, **fields):
    """Float32, or quantised to `wider` times the usual range."""
    if kind not in QPARAMS:
        return Spec(kind, shape, **fields)
    return Spec(kind, shape, **{"scale": QPARAMS[kind][0] * wider, "zero_point": QPARAMS[kind][1], **fields})


def fed(values, dtype=None):
    """An input with these values, whose shape is never free."""
    spec = constant(values, dtype)
    return spec.but(data=None, values=spec.data, fixed=range(len(spec.shape)))


def drawn(spec, seed=0):
    """A random constant."""
    return spec.but(data=spec.draw(np.random.default_rng([seed, *spec.shape])))


def variable(spec):
    return spec.but(fields={"isVariable": True})


def register(name, net, **settings):
    count = sum(key.rpartition("-")[0] == name for key in CASES)
    CASES[f"{name}-{count}"] = Case(net, **settings)


def case(name, *operands, **arguments):
    """A model of one operator. The keywords are those of `Case` and of `Net.add`."""
    settings = {key: arguments.pop(key) for key in Case.__annotations__ if key in arguments}
    net = Net()
    outputs = net.add(name, *operands, **arguments)
    register(name, net.returns(*(outputs if isinstance(outputs, list) else [outputs])), **settings)


def model(**settings):
    """For a function that fills an empty `Net`."""

    def add(build):
        net = Net()
        build(net)
        register(build.__name__, net, **settings)

    return add


for module in iter_modules(__path__):
    import_module(f"{__name__}.{module.name}")
