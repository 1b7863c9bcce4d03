"""Shows that loading is linear: time and peak memory from a file through its trial run, at two sizes."""

import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from inferd.compiler.compiler import Compiler
from inferd.config import ModelSettings
from inferd.files import ModelFiles
from long_models import LONG_MODELS

_SIZES = (1_000, 10_000)


def _peak_mib() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _load(small: Path, path: Path) -> tuple[float, float]:
    """Gives the processor seconds, and the growth of the peak in MiB. The small model pays for the imports."""
    Compiler(ModelFiles(small), ModelSettings()).compile()
    before = _peak_mib()
    start = time.process_time()
    Compiler(ModelFiles(path), ModelSettings()).compile()
    return time.process_time() - start, _peak_mib() - before


def main() -> None:
    print("| Model | Seconds | Ratio | MiB | Ratio |\n|---|---|---|---|---|")
    fresh = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
        for name, (suffix, make) in LONG_MODELS.items():
            small, *paths = (Path(folder, f"{count}{suffix}") for count in (8, *_SIZES))
            for path in (small, *paths):
                path.write_bytes(make(int(path.stem)))
            measures = zip(*(pool.submit(_load, small, path).result() for path in paths), strict=True)
            cells = (f"{first:.1f} / {second:.1f} | {second / first:.1f}" for first, second in measures)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
