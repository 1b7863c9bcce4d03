from formats.tflite.cases import drawn, fed, model, of_kind, real, tensor

BOOL, INT32, RESOURCE = tensor("bool"), tensor("int32"), tensor("resource")
OFTEN = [None] * 6


def handle(net, name):
    return net.add("VAR_HANDLE", out=RESOURCE, container="", sharedName=name)


def initializer(net, **values):
    (init,) = net.subgraph()
    for name, value in values.items():
        init.add("ASSIGN_VARIABLE", handle(init, name), value, out=[])
    return init.index


def accumulate(net, variable, amount, like):
    total = net.add("ADD", net.add("READ_VARIABLE", variable, out=like), amount, out=like)
    net.add("ASSIGN_VARIABLE", variable, total, out=[])
    return total


def counted(net, limit, *specs):
    """The condition of a loop whose first value counts its turns."""
    condition, iteration, *_ = net.subgraph(INT32, *specs)
    return condition.returns(condition.add("LESS", iteration, limit, out=BOOL)).index


def repeat(net, condition, body, *operands):
    outputs = [body.specs[index] for index in body.inputs]
    return net.add("WHILE", *operands, out=outputs, condSubgraphIndex=condition, bodySubgraphIndex=body.index)


for kind in ("float32", "int8"):

    @model(calls=OFTEN)
    def branches_of_two_shapes(net, kind=kind):
        spec = of_kind(kind, 2, 3)
        (first, a, b), (second, c, d) = net.subgraph(spec, spec), net.subgraph(spec, spec)
        first.returns(first.add("ADD", a, b), b)
        second.returns(second.add("CONCATENATION", c, d), drawn(spec))
        arms = {"thenSubgraphIndex": first.index, "elseSubgraphIndex": second.index}
        net.returns(*net.add("IF", tensor("bool", 1), spec, spec, out=[spec.result] * 2, **arms))


for skipped in (1, 0):

    @model()
    def loop_over_steps(net, skipped=skipped):
        """A recurrent layer as converters write it. Each row replaces one of a list, or else is put in between."""
        specs = real(3), real(5, 3), real(5, 3), real(3, 3)
        body, iteration, hidden, outputs, x, weights = net.subgraph(INT32, *specs)
        mixed = body.add("FULLY_CONNECTED", hidden, weights, None, keepNumDims=True)
        new = body.add("TANH", body.add("ADD", mixed, body.add("GATHER", x, iteration)))
        size, start = (
            body.add("CONCATENATION", body.add("EXPAND_DIMS", row, 0), [column])
            for row, column in ((iteration, -1), (body.add("ADD", iteration, skipped), 0))
        )
        before, after = body.add("SLICE", outputs, [0, 0], size), body.add("SLICE", outputs, start, [-1, -1])
        written = body.add("CONCATENATION", before, body.add("EXPAND_DIMS", new, 0), after)
        body.returns(body.add("ADD", iteration, 1), new, written, x, weights)
        operands = 0, specs[0].but(fixed=[0]), drawn(specs[1]), specs[2], drawn(specs[3])
        net.returns(*repeat(net, counted(net, 4, *specs), body, *operands)[:3])


@model(calls=OFTEN)
def loop_that_grows_or_never_turns(net):
    body, iteration, x = net.subgraph(INT32, real(2))
    body.returns(body.add("ADD", iteration, 1), body.add("CONCATENATION", x, body.add("NEG", x)))
    net.returns(*repeat(net, counted(net, 3, real(2)), body, tensor("int32", bounds=(0, 4)), real(2)))


@model()
def loop_that_swaps(net):
    body, iteration, a, b = net.subgraph(INT32, real(2), real(2))
    body.returns(body.add("ADD", iteration, 1), body.add("SUB", b, 0.0), body.add("SUB", a, 1.0))
    net.returns(*repeat(net, counted(net, 3, real(2), real(2)), body, fed(0), real(2), real(2)))


@model()
def composites_inside_each_other(net):
    def call(caller, callee, *operands):
        options = {"name": "odml.example", "decompositionSubgraphIndex": callee.index, "compositeAttributes": [0, 0, 1]}
        return caller.add("STABLEHLO_COMPOSITE", *operands, **options)

    (outer, x, y), (inner, z) = net.subgraph(real(2, 3), real(3)), net.subgraph(real(2, 3))
    inner.returns(inner.add("TANH", z))
    outer.returns(outer.add("MUL", call(outer, inner, x), y))
    net.returns(call(net, inner, call(net, outer, real(2, 3), drawn(real(3)))))


@model(calls=OFTEN)
def streaming_buffer(net):
    net.add("CALL_ONCE", out=[], initSubgraphIndex=initializer(net, past=drawn(real(3, 2)), frozen=drawn(real(4, 2))))
    past = handle(net, "past")
    window = net.add("CONCATENATION", net.add("READ_VARIABLE", past, out=real(3, 2)), real(1, 2))
    net.add("ASSIGN_VARIABLE", past, net.add("SLICE", window, [1, 0], [-1, -1]), out=[])
    net.returns(
        net.add("FULLY_CONNECTED", window, net.add("READ_VARIABLE", handle(net, "frozen"), out=real(4, 2)), None)
    )


@model(calls=OFTEN)
def quantized_variable(net):
    spec = of_kind("int8", 4)
    net.add("CALL_ONCE", out=[], initSubgraphIndex=initializer(net, last=drawn(spec)))
    before = net.add("READ_VARIABLE", handle(net, "last"), out=spec)
    net.add("ASSIGN_VARIABLE", handle(net, "last"), spec, out=[])
    net.returns(net.add("DEQUANTIZE", before, out=real()))


@model(calls=["add", "read", "add", "set", "read", "add", "read"])
def state_that_signatures_share(net):
    init, (reader,), (setter, value) = initializer(net, total=[1.0, 2.0]), net.subgraph(), net.subgraph(real(3, 2))
    for method in (net, reader, setter):
        method.add("CALL_ONCE", out=[], initSubgraphIndex=init)
    net.returns(accumulate(net, handle(net, "total"), real(2), real(2)), signature="add")
    reader.returns(reader.add("READ_VARIABLE", handle(reader, "total"), out=real(2)), signature="read")
    setter.add("ASSIGN_VARIABLE", handle(setter, "total"), setter.add("SUM", value, [0]), out=[])
    setter.returns(setter.add("NEG", value), signature="set")


@model(calls=OFTEN)
def variable_that_grows(net):
    net.add("CALL_ONCE", out=[], initSubgraphIndex=initializer(net, log=[1.0]))
    log = net.add("CONCATENATION", net.add("READ_VARIABLE", handle(net, "log"), out=real()), real(2))
    net.add("ASSIGN_VARIABLE", handle(net, "log"), log, out=[])
    net.returns(log)


@model(calls=OFTEN)
def variables_in_a_branch_in_a_loop(net):
    """One is passed in as a handle, and one is named where it is used."""
    net.add("CALL_ONCE", out=[], initSubgraphIndex=initializer(net, passed=[0.0, 1.0], named=0))
    (first, passed, x), (second, _, y) = net.subgraph(RESOURCE, real(2)), net.subgraph(RESOURCE, real(2))
    first.returns(accumulate(first, passed, x, real(2)))
    accumulate(second, handle(second, "named"), 1, INT32)
    second.returns(second.add("SIN", y))
    body, iteration, passed, x = net.subgraph(INT32, RESOURCE, real(2))
    is_positive = body.add("GREATER", body.add("SUM", x, [0]), 0.0, out=BOOL)
    chosen = body.add(
        "IF", is_positive, passed, x, out=real(2), thenSubgraphIndex=first.index, elseSubgraphIndex=second.index
    )
    body.returns(body.add("ADD", iteration, 1), passed, body.add("SUB", chosen, 0.5))
    *_, last = repeat(net, counted(net, 3, RESOURCE, real(2)), body, 0, handle(net, "passed"), real(2))
    net.returns(last, net.add("READ_VARIABLE", handle(net, "named"), out=INT32))
