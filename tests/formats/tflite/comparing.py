"""Runs a model on LiteRT and on inferd, and compares the answers."""

from dataclasses import dataclass

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from formats.tflite.network import Net
from support.models import assert_close, load


@dataclass
class Case:
    net: Net
    #: For real numbers, a share of the range; for quantised ones, steps. Plain integers must be equal.
    tolerance: float = 1e-5
    steps: int = 1
    #: Whether the yardstick is LiteRT with its XNNPACK delegate, and not its own kernels.
    delegated: bool = False
    #: The signatures to call, in turn and on one state.
    calls: tuple = (None, None)
    #: From the inputs to the outputs, for what LiteRT cannot run.
    formula: object = None
    #: Whether that driver must take every convolution and matrix product.
    products_on_xnnpack: bool = True


class LiteRT:
    def __init__(self, net, delegated=False):
        resolver = OpResolverType.AUTO if delegated else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self._net = net
        self._interpreter = Interpreter(model_content=net.content(), experimental_op_resolver_type=resolver)
        self._interpreter.allocate_tensors()

    def run(self, inputs, signature=None):
        if signature:
            results = self._interpreter.get_signature_runner(signature)(**{f"in{at}": x for at, x in enumerate(inputs)})
            return [results[f"out{at}"] for at in range(len(results))]
        for index, value in zip(self._net.inputs, inputs, strict=True):
            self._interpreter.set_tensor(index, value)
        self._interpreter.invoke()
        return [*map(self._output, self._interpreter.get_output_details())]

    def _output(self, details):
        if 0 in details["shape"]:  # it refuses to hand out an empty tensor
            return np.empty(details["shape"], details["dtype"])
        return np.asarray(self._interpreter.get_tensor(details["index"]))


def executor_of(content, folder, **settings):
    (folder / "model.tflite").write_bytes(content)
    return load(folder / "model.tflite", **settings)


def litert_answers(case):
    """Each call as (signature, inputs, outputs)."""
    random, answers = np.random.default_rng(0), []
    litert = None if case.formula else LiteRT(case.net, case.delegated)
    for signature in case.calls:
        net = case.net.signatures.get(signature, case.net)
        inputs = [net.specs[index].draw(random) for index in net.inputs]
        answers.append((signature, inputs, litert.run(inputs, signature) if litert else case.formula(*inputs)))
    return answers


def assert_answers(case, answers, executor):
    state = {}
    for signature, inputs, outputs in answers:
        net = case.net.signatures.get(signature, case.net)
        results = executor.run(signature or "forward", inputs, state)
        assert [(x.dtype, x.shape) for x in results] == [(x.dtype, x.shape) for x in outputs]
        for index, ours, theirs in zip(net.outputs, results, outputs, strict=True):
            if net.specs[index].scale is not None:
                np.testing.assert_allclose(ours.astype(int), theirs.astype(int), rtol=0, atol=case.steps)
            elif theirs.dtype.kind == "f":
                assert_close([ours], [theirs], case.tolerance)
            else:
                np.testing.assert_array_equal(ours, theirs)
