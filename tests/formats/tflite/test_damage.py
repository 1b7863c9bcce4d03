"""Any of the cases, damaged, gives a model or a `ModelError`. Set INFERD_MUTATIONS for a longer search."""

import os
from contextlib import suppress

import numpy as np

from formats.tflite.cases import CASES
from inferd.files import ModelFiles
from inferd.formats import read_model
from inferd.graph.errors import ModelError
from inferd.registry import evaluate

#: Of each case.
MUTATIONS = max(int(os.environ.get("INFERD_MUTATIONS", "40")) // 40, 1)


def mutants(name):
    random = np.random.default_rng([*name.encode()])
    original = np.frombuffer(CASES[name].net.content(free=random.random() < 0.5), np.uint8)
    # Small numbers are offsets, sizes, indices and options; the rest is mostly weights and names.
    structure = np.flatnonzero((original > 0) & (original < 32))
    for _ in range(MUTATIONS):
        damaged = original.copy()
        damaged[(random.choice(structure) + random.choice([0, 0, 0, 3])) % len(damaged)] = random.choice(
            [0, 1, 2, 3, 4, 5, 9, 127, 255]
        )
        yield damaged


def test_damage_gives_a_model_or_a_model_error_and_nothing_else(tmp_path):
    path, read = tmp_path / "model.tflite", 0
    for name in CASES:
        for damaged in mutants(name):
            damaged.tofile(path)
            with suppress(ModelError):
                read_model(ModelFiles(path), evaluate)
                read += 1
    assert 0 < read < MUTATIONS * len(CASES)
