"""Every case gives LiteRT's answers, on every driver, with fixed and with free dimensions."""

import pytest
from ai_edge_litert.schema_py_generated import BuiltinOperator

from formats.tflite.cases import CASES
from formats.tflite.cases.random import RANDOM
from formats.tflite.comparing import assert_answers, executor_of, litert_answers
from inferd.formats.tflite.operators import OPERATORS
from inferd.registry import REFERENCE, installed_drivers


@pytest.mark.parametrize("name", CASES)
def test_answers(name, tmp_path):
    case = CASES[name]
    answers = litert_answers(case)
    for content in dict.fromkeys(case.net.content(free) for free in (False, True)):
        for driver in installed_drivers():
            # The reference runs the graph as the reader gives it, and the others what all passes make of it.
            settings = {"drivers": (driver, REFERENCE), "placement": "ordered"}
            settings = {"drivers": (driver,), "optimization": "none"} if driver == REFERENCE else settings
            assert_answers(case, answers, executor := executor_of(content, tmp_path, **settings))
            if driver == "xnnpack" and case.products_on_xnnpack:
                steps = [step for method in executor.description.methods for step in executor.report(method)]
                assert not [step.reason for step in steps if step.macs and step.driver != driver]


def test_every_operator_has_a_case():
    nets = [*(case.net for case in CASES.values()), *RANDOM.values()]
    assert {name for net in nets for name in net.operator_names} == OPERATORS.keys()


def test_the_only_builtins_that_are_left_out():
    never_run = {"CALL", "CONCAT_EMBEDDINGS", "CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"}
    of_strings = {"HASHTABLE", "HASHTABLE_FIND", "HASHTABLE_IMPORT", "HASHTABLE_SIZE", "SKIP_GRAM"}
    builtins = {name for name in vars(BuiltinOperator) if name.isupper() and not name.startswith("STABLEHLO_")}
    assert builtins - OPERATORS.keys() == never_run | of_strings
