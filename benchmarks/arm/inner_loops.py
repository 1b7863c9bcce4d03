"""Runs the inner loops of the built NEON kernels through llvm-mca's model of the Neoverse N1, the A76's twin.

The model knows the pipelines, and takes every load for a hit in the nearest cache.
"""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

#: LLVM 14 has no model of the N1, and would take the Cortex-A57's.
_MCA = "llvm-mca-19"
_PEAK_PER_CYCLE = 2
_ITERATIONS = 200
_BAR = 0.85
#: A product's loop with fewer sums is for the last rows of a block, or for a single row.
_MIN_SUMS = 7
#: These are the build and the function of each kernel, and the multiply-adds that its main loops have.
_KERNELS = {
    "Dense, float32": ("dotprod", "multiply_reals", r"fmla .*\]"),
    "Dense, float16": ("half", "multiply_reals", r"fmla .*\]"),
    "Dense, int8": ("dotprod", "multiply_int8", r"sdot .*\]"),
    "Depthwise, float32": ("dotprod", "sum_dense_kernel", r"fmla "),
    "Depthwise, float16": ("half", "sum_dense_kernel", r"fmla "),
}
_BRANCH = re.compile(r"(b|b\.\w+|bl|blr|br|cbn?z|tbn?z|ret)\b")


def report_inner_loops(libraries: Path) -> None:
    print(f"| Kernel | Loops | Share of the N1's peak: lowest; highest (bar {_BAR:.0%}) |\n|---|--:|---|")
    for name, (variant, function, pattern) in _KERNELS.items():
        shares = []
        for loop in _loops(libraries / f"libkernels_{variant}.so", function):
            products = [line for line in loop if re.match(pattern, line)]
            sums = {line.split()[1] for line in products}
            # The loops for the last words of a run have one product for each sum.
            if len(sums) >= _MIN_SUMS and len(products) >= 2 * len(sums):
                shares.append(len(products) / _PEAK_PER_CYCLE / _cycles(loop))
        print(f"| {name} | {len(shares)} | {min(shares):.1%}; {max(shares):.1%} |")


def _loops(library: Path, function: str) -> Iterator[list[str]]:
    """Yields the instructions of each loop that has no other branch than its own."""
    command = ["aarch64-linux-gnu-objdump", "--no-show-raw-insn", "--disassemble", str(library)]
    whole = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    (listing,) = re.findall(rf"(?s)<{function}(?:\.[\w.]+)?>:\n(.*?)\n\n", whole)  # The compiler may add a suffix.
    lines = [(int(at, 16), " ".join(text.split())) for at, text in re.findall(r"(?m)^ +(\w+):\t([^/<\n]*)", listing)]
    places = {address: place for place, (address, _) in enumerate(lines)}
    last_branch = -1
    for place, (_, text) in enumerate(lines):
        if not _BRANCH.match(text):
            continue
        rest, _, target = text.rpartition(" ")
        start = places.get(int(target, 16), -1) if re.fullmatch(r"[0-9a-f]+", target) else -1
        if last_branch < start <= place:
            yield [*(each for _, each in lines[start:place]), f"{rest} ."]
        last_branch = place


def _cycles(loop: list[str]) -> float:
    command = [_MCA, "-mtriple=aarch64", "-mcpu=neoverse-n1", f"-iterations={_ITERATIONS}", "-all-views=0"]
    report = subprocess.run(
        [*command, "-summary-view"], input="\n".join(loop), check=True, capture_output=True, text=True
    )
    (cycles,) = re.findall(r"Total Cycles: +(\d+)", report.stdout)
    return int(cycles) / _ITERATIONS
