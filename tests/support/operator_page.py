"""Prints docs/operators.md: the readers' tables, and what each driver answers to the common list of cases."""

import re
import textwrap
from collections import defaultdict

from inferd.formats.onnx import operators as onnx
from inferd.formats.pte import aten
from inferd.formats.tflite import operators as tflite
from inferd.graph import Graph, Node, ops
from inferd.registry import open_driver
from support.driver_cases import DRIVERS, OPTIONS, all_cases, refusal_of

HEAD = """# Operators

`make docs` writes this page from the code. The pages on [ExecuTorch](executorch.md), [TFLite](tflite.md) and
[ONNX](onnx.md) say which attributes and types are refused.
"""


def section(title, names):
    listed = ", ".join(f"`{name}`" for name in sorted(set(names), key=lambda name: (name.lower(), name)))
    return f"### {title}\n\n{textwrap.fill(listed, 120, break_on_hyphens=False, break_long_words=False)}\n"


def grouped(pairs):
    groups = defaultdict(list)
    for title, name in pairs:
        groups[title].append(name)
    return [section(*group) for group in sorted(groups.items())]


def onnx_entry(name):
    domain, _, operator = name.rpartition(".")
    return f"Domain {domain}" if domain else "Default domain", operator


def driver_section(name):
    driver, answers = open_driver(name, OPTIONS), defaultdict(set)
    for case in all_cases():
        output = case.op.infer(*case.operands)
        refusal = refusal_of(driver, Graph.around([Node(case.op, case.operands, (output,))], [output]))
        answers[str(case.op.label)].add(refusal)
    return section(f"Operations that `{name}` runs", [label for label, found in answers.items() if None in found])


def page():
    parts = [
        HEAD,
        "## ExecuTorch\n",
        *grouped(
            (f"Namespace {parts[0]}", parts[1]) for parts in (re.split("::|[.]", name) for name in aten.OPERATORS)
        ),
        "## TFLite\n",
        *grouped(("Custom" if "(custom)" in name else "Builtins", name.split()[0]) for name in tflite.OPERATORS),
        "## ONNX\n",
        *grouped(map(onnx_entry, onnx.OPERATORS)),
        section("Run by expanding their definition", onnx.EXPANDED),
        "## Drivers\n",
        "Readers lower every operator to the graph's own operations. `reference` runs all of them. Another driver\n"
        "may refuse some types or attributes of those that it runs; `inferd explain` then gives the reason.\n",
        section("Operations", (kind.__struct_config__.tag for kind in ops.OPERATIONS)),
        *map(driver_section, DRIVERS),
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
