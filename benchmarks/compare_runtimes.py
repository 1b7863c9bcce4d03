"""Times inferd beside each format's own runtime, in alternating blocks of one run, and checks that they agree.

MobileNetV2 and ResNet-18 are exported on first use; give other model files as arguments.
"""

import argparse
import statistics
from pathlib import Path

from exports import exported
from peers import PEERS
from served import serving
from timing import BLOCK_SECONDS, check_agreement, ratio_of, seconds_per_call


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
    times = " | ".join(f"{statistics.median(values) * 1e3:.2f}" for values in (theirs, compute, over_http))
    name = path.parent.name if path.stem == "model" else path.name
    return f"| {name} | {threads} | {peer_name} | {times} | {ratio_of(compute, theirs)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    paths = [exported("mobilenet_v2.pte"), exported("resnet_18.pte"), *arguments.models]
    print(
        "| Model | Threads | Peer | Peer, ms | inferd compute, ms | inferd over HTTP, ms | Compute ratio (quartiles) |"
    )
    print("|---|--:|---|--:|--:|--:|---|")
    for path in paths:
        for threads in (1, 2):
            print(compare(path, threads, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
