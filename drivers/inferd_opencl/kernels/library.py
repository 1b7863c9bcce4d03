"""Finds a kernel's program, and that program's source or binary. Compiling is the job of `runtime/programs.py`."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from inferd.driver import DriverError

PACKAGED = Path(__file__).parent

_KERNELS_BY_PROGRAM = {
    "binary": ["map_binary"],
    "convolution": ["convolve"],
    "depthwise": ["convolve_depthwise"],
    "dynamic_grid": ["quantize_dynamically"],
    "gather": ["look_up"],
    "integers": [
        *("choose_integers", "combine_integers", "compare_integers", "give_integers", "take_integers"),
        *("integers_to_reals", "reals_to_integers"),
    ],
    "layer_norm": ["normalize_layer"],
    "matmul": ["multiply_matrices"],
    "matrix_vector": ["multiply_vector"],
    "movement": ["place", "rearrange", "rewrap"],
    "pool": ["pool"],
    "reduce": ["reduce", "reduce_few"],
    "resize": ["resize"],
    "softmax": ["softmax"],
    "sort": ["make_keys", "merge_runs"],
    "transfer": ["give_output", "take_input"],
    "unary": ["map_unary"],
    "where": ["choose"],
}
PROGRAMS = {kernel: program for program, kernels in _KERNELS_BY_PROGRAM.items() for kernel in kernels}

_INCLUDE = re.compile(r'^[ \t]*#include[ \t]+"([^"]+)\.cl".*$', re.MULTILINE)


def variant_name(program: str, defines: Sequence[str]) -> str:
    return ".".join([program, *sorted(defines)])


class KernelLibrary:
    """The package's programs, with those of the kernel path in their place.

    It reads the files once and never changes, so that `digest` stays true.
    """

    def __init__(self, kernel_path: Path | None = None) -> None:
        self._files = _read(PACKAGED)
        self._places = "the package"
        if kernel_path:
            self._files |= _read(kernel_path)
            self._places = f"{kernel_path} or the package"
        self.digest = hashlib.sha256(repr(sorted(self._files.items())).encode()).hexdigest()

    def program_of(self, kernel: str) -> str:
        if kernel not in PROGRAMS:
            raise DriverError(f"unknown kernel '{kernel}'")
        return PROGRAMS[kernel]

    def binary(self, program: str, defines: Sequence[str]) -> bytes | None:
        """Returns the kernel path's binary for these defines, if it has one. That is used in place of the source."""
        return self._files.get(f"{variant_name(program, defines)}.bin")

    def source(self, program: str, within: tuple[str, ...] = ()) -> str:
        """Returns the source with its includes filled in. The compiler's messages name each file and its own lines."""
        if program in within:
            raise DriverError(f"{program}.cl includes itself")
        if (content := self._files.get(f"{program}.cl")) is None:
            raise DriverError(f"unknown program '{program}': there is no {program}.cl in {self._places}")
        try:
            text = re.sub(r"\r\n?", "\n", content.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise DriverError(f"{program}.cl is not UTF-8 text; save it as UTF-8") from None

        def included(match: re.Match[str]) -> str:
            next_line = text.count("\n", 0, match.end()) + 2
            return f'{self.source(match[1], (*within, program))}\n#line {next_line} "{program}.cl"'

        return f'#line 1 "{program}.cl"\n{_INCLUDE.sub(included, text)}'


def _read(folder: Path) -> dict[str, bytes]:
    try:
        paths = [path for path in folder.iterdir() if path.suffix in (".cl", ".bin") and path.is_file()]
        return {path.name: path.read_bytes() for path in paths}
    except OSError as error:
        raise DriverError(f"cannot read the kernels in {error.filename}: {error.strerror}") from None
