"""inferd and the servers that a user might pick instead, each serving one ONNX file on loopback."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from peers import INFERD
from running import free_port

MODEL = "model"
TRITON = "Triton"
MLSERVER = "MLServer"

_ADAPTERS = Path(__file__).with_name("adapters")
_BUILD = Path(__file__).parents[1] / "build"
_PYTHON = sysconfig.get_python_version()


@dataclass(frozen=True)
class Server:
    """A server whose files are in place. It can be started again and again."""

    command: list[str | Path]
    port: int
    folder: Path
    environment: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def started(self) -> Iterator[int]:
        """Gives the id of its process."""
        environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "OTEL_SDK_DISABLED": "true"} | self.environment
        with (self.folder / "log").open("w") as log:
            process = subprocess.Popen(
                self.command, stdout=log, stderr=log, cwd=self.folder, env=environment, start_new_session=True
            )
        try:
            yield process.pid
        except BaseException:
            sys.stderr.write((self.folder / "log").read_text()[-4000:])
            raise
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _inferd(file: Path, threads: int, folder: Path) -> Server:
    shutil.copy(file, _made(folder / "models") / f"{MODEL}.onnx")
    flags = [
        f"--listen=127.0.0.1:{(port := free_port())}",
        "--cache-dir=cache",
        f"--set=drivers.xnnpack.threads={threads}",
    ]
    return Server([sys.executable, "-m", "inferd", "serve", "models", *flags], port, folder)


def _triton(file: Path, threads: int, folder: Path) -> Server:
    """Uses the Python backend, the only one in `nvidia-pytriton`, with as many instances as fill the cores."""
    packages = _BUILD / "triton" / "lib" / f"python{_PYTHON}" / "site-packages"
    home = packages / "pytriton" / "tritonserver"
    version = _made(folder / "models" / MODEL / "1")
    shutil.copy(file, version / "model.onnx")
    shutil.copy(_ADAPTERS / "for_triton.py", version / "model.py")
    (stub := home / "backends" / "python" / "triton_python_backend_stub").unlink(missing_ok=True)
    shutil.copy(home / "python_backend_stubs" / _PYTHON / stub.name, stub)
    stub.chmod(0o755)
    graph = onnx.shape_inference.infer_shapes(onnx.load(file)).graph
    instances = max(1, len(os.sched_getaffinity(0)) // threads)
    lines = ['backend: "python"', f"instance_group {{ kind: KIND_CPU count: {instances} }}"]
    for role, values in (("input", graph.input), ("output", graph.output)):
        for value in values:
            dims = [dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim]
            lines.append(f'{role} {{ name: "{value.name}" data_type: TYPE_FP32 dims: {dims} }}')
    (version.parent / "config.pbtxt").write_text("\n".join(lines))
    flags = ["--model-repository=models", f"--backend-directory={home / 'backends'}", "--allow-grpc=false"]
    flags += ["--http-address=127.0.0.1", f"--http-port={(port := free_port())}"]
    flags += ["--metrics-address=127.0.0.1", f"--metrics-port={free_port()}"]
    libraries = f"{packages / 'nvidia_pytriton.libs'}:{sysconfig.get_config_var('LIBDIR')}"
    environment = {"PATH": f"{_BUILD / 'triton' / 'bin'}:{os.environ['PATH']}", "LD_LIBRARY_PATH": libraries}
    return Server([home / "bin" / "tritonserver", *flags], port, folder, environment | {"THREADS": str(threads)})


def _mlserver(file: Path, threads: int, folder: Path) -> Server:
    """Runs it in one process, which is its quickest for a tiny model."""
    shutil.copy(file, folder / "model.onnx")
    shutil.copy(_ADAPTERS / "for_mlserver.py", folder / "runtime.py")
    ports = {f"{kind}_port": free_port() for kind in ("http", "grpc", "metrics")}
    settings = {"host": "127.0.0.1", "debug": False, "parallel_workers": 0, **ports}
    (folder / "settings.json").write_text(json.dumps(settings))
    (folder / "model-settings.json").write_text(json.dumps({"name": MODEL, "implementation": "runtime.Runtime"}))
    return Server(
        [_BUILD / "mlserver" / "bin" / "mlserver", "start", "."], ports["http_port"], folder, {"THREADS": str(threads)}
    )


def _made(folder: Path) -> Path:
    folder.mkdir(parents=True)
    return folder


SERVERS: dict[str, Callable[[Path, int, Path], Server]] = {INFERD: _inferd, TRITON: _triton, MLSERVER: _mlserver}
