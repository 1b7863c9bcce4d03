"""Times inferd beside each format's own runtime, in alternating blocks of one run, and checks that they agree.

MobileNetV2 and ResNet-18 are exported on first use; give other model files as arguments.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

from peers import PEERS, Arrays, Run
from served import serving

EXPORTS = Path(__file__).parents[1] / "build" / "models"
BLOCK_SECONDS = 0.25
#: Long enough for the other side's thread pool to stop spinning.
PAUSE_SECONDS = 0.1
#: As a share of the output's range. Two right kernels for a quantised model differ by whole steps.
FLOAT_TOLERANCE, QUANTIZED_TOLERANCE = 1e-4, 0.08


def exported_models() -> list[Path]:
    paths = [EXPORTS / f"{name}.pte" for name in ("mobilenet_v2", "resnet_18")]
    for path in paths:
        if not path.exists():
            from networks import export

            EXPORTS.mkdir(parents=True, exist_ok=True)
            export(path.stem, path)
    return paths


def check_agreement(ours: Arrays, theirs: Arrays) -> None:
    for got, want in zip(ours, theirs, strict=True):
        tolerance = FLOAT_TOLERANCE if want.dtype.kind == "f" else QUANTIZED_TOLERANCE
        np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=0, atol=tolerance * np.ptp(want))


def seconds_per_call(run: Run, inputs: Arrays, calls: int) -> float:
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    for _ in range(calls):
        run(inputs)
    return (time.perf_counter() - start) / calls


def compare(path: Path, threads: int, rounds: int) -> str:
    """A row of the table."""
    peer_name, load = PEERS[path.suffix]
    peer = load(path, threads)
    compute, over_http, theirs = [], [], []
    with serving(path, threads) as daemon:
        inputs = daemon.invented_inputs()
        check_agreement(daemon.run(inputs), peer(inputs))
        calls = max(3, round(BLOCK_SECONDS / seconds_per_call(peer, inputs, 3)))
        for _ in range(rounds):
            before = daemon.compute_seconds()
            over_http.append(seconds_per_call(daemon.run, inputs, calls))
            compute.append((daemon.compute_seconds() - before) / calls)
            theirs.append(seconds_per_call(peer, inputs, calls))
    low, ratio, high = statistics.quantiles([a / b for a, b in zip(compute, theirs, strict=True)], n=4)
    times = " | ".join(f"{statistics.median(values) * 1e3:.2f}" for values in (theirs, compute, over_http))
    name = path.parent.name if path.stem == "model" else path.name
    return f"| {name} | {threads} | {peer_name} | {times} | {ratio:.2f} ({low:.2f} to {high:.2f}) |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    paths = [*exported_models(), *arguments.models]
    print(
        "| Model | Threads | Peer | Peer, ms | inferd compute, ms | inferd over HTTP, ms | Compute ratio (quartiles) |"
    )
    print("|---|--:|---|--:|--:|--:|---|")
    for path in paths:
        for threads in (1, 2):
            print(compare(path, threads, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
