"""The commands and their flags. Each imports what it needs when it runs, so that `serve` never loads a reader."""

import signal
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import click

from inferd import __version__
from inferd.config import Config, load_config
from inferd.config.loading import read_sources
from inferd.errors import ConfigError
from inferd.graph import InferdError
from inferd.log import configure_logging
from inferd.systemd import ServiceManager

_Command = TypeVar("_Command", bound=Callable[..., None])
_PATH = click.Path(path_type=Path, readable=False)  # The commands have their own errors for unreadable paths.


class _Commands(click.Group):
    """The group of all commands. It shows an `InferdError` as one message, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except InferdError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(prog)s %(version)s")
def commands() -> None:
    """Serve ExecuTorch, TFLite and ONNX models over local HTTP."""


def _configurable(command: _Command) -> _Command:
    file = click.option("--config", type=_PATH, metavar="FILE", help="A TOML config file.")
    assignments = click.option(
        "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="A dotted config key and a TOML value."
    )
    return file(assignments(command))


_inputs = click.argument("inputs", nargs=-1, metavar="[[NAME=]FILE]...")
_method = click.option("--method", metavar="NAME", help="A method or signature other than the default one.")


@commands.command()
@click.argument("directory", type=_PATH, required=False, metavar="[DIR]")
@click.option("--listen", metavar="HOST:PORT|unix:PATH", help="Where to listen; 127.0.0.1:8000 by default.")
@click.option("--cache-dir", type=_PATH, metavar="DIR", help="Where compiled plans are kept.")
@_configurable
def serve(
    directory: Path | None,
    listen: str | None,
    cache_dir: Path | None,
    config: Path | None,
    assignments: tuple[str, ...],
) -> None:
    """Serve the models in DIR, and follow its changes."""
    given = (("repository", "path", directory), ("server", "listen", listen), ("cache", "dir", cache_dir))

    def read_config() -> Config:
        return load_config(config, assignments, {table: {key: str(value)} for table, key, value in given if value})

    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The daemon handles it once there is something to reload.
    manager = ServiceManager()
    settings = read_config()
    if settings.repository.path is None:
        raise ConfigError("no model directory: give DIR, or set repository.path")
    configure_logging(settings.log.level)

    from inferd.ipc.spawner import Spawner

    with closing(Spawner(settings.log.level)) as spawner:
        import uvloop

        from inferd.protocols.installed import make_protocols
        from inferd.server import daemon

        root = settings.repository.path.absolute()
        uvloop.run(daemon.serve(root, settings, read_config, spawner, manager, make_protocols))


@commands.command()
@click.argument("model", type=_PATH)
@_inputs
@_method
@click.option(
    "--output",
    type=_PATH,
    metavar="FILE",
    help="Save the picture with its predictions drawn, the outputs as .npz, the speech, or the subtitles.",
)
@_configurable
def run(
    model: Path,
    inputs: tuple[str, ...],
    method: str | None,
    output: Path | None,
    config: Path | None,
    assignments: tuple[str, ...],
) -> None:
    """Run a model's file or folder once, with no daemon, and print the answer.

    The input is one picture, such as a JPEG. Or the inputs are .npy files, in the model's order or each with its
    NAME; or one .npz file; or one .json file with the body of an inference request.

    A model for text takes the texts themselves, or - for the standard input. A reranker's first text is the query. A
    model that transcribes takes a sound file. A voice takes a text, and needs --output.
    """
    from inferd.cli import offline, run_once

    settings = load_config(config, assignments)
    run_once.run_once(offline.open_model(model, settings), settings, method, inputs, output)


@commands.command()
@click.argument("model", type=_PATH)
@_inputs
@_method
@click.option("--profile", is_flag=True, help="Also time each operation.")
@click.option("--json", "as_json", is_flag=True, help="Print what the plan route gives.")
@_configurable
def explain(
    model: Path,
    inputs: tuple[str, ...],
    method: str | None,
    profile: bool,
    as_json: bool,
    config: Path | None,
    assignments: tuple[str, ...],
) -> None:
    """Show a model file's inputs and outputs, which driver runs what, and why.

    Inputs are tensors, as for `run`. With none, it measures on invented ones.
    """
    from inferd.cli import explain, offline

    explain.explain(offline.open_model(model, load_config(config, assignments)), method, inputs, profile, as_json)


@commands.command()
@click.argument("model", type=_PATH)
@_inputs
@_method
@click.option("--size", "sizes", multiple=True, metavar="NAME=SIZES", help="A free dimension: 64, 5..64 or 32..640:32.")
@click.option("--shape", "shapes", multiple=True, metavar="INPUT=SIZES,...", help="An input's shape: 1,3,48,64..640.")
@click.option("--value", "values", multiple=True, metavar="INPUT=N,...", help="Its values, or a dimension's name.")
@click.option("--seconds", type=click.FloatRange(0, 1e6), default=3, metavar="N", help="For each driver; 3 by default.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with times in seconds.")
@_configurable
def bench(
    model: Path,
    inputs: tuple[str, ...],
    method: str | None,
    sizes: tuple[str, ...],
    shapes: tuple[str, ...],
    values: tuple[str, ...],
    seconds: float,
    as_json: bool,
    config: Path | None,
    assignments: tuple[str, ...],
) -> None:
    """Measure a model file's latency and throughput on each driver, with no daemon.

    Inputs are tensors, as for `run`. With none, it measures on invented ones, of the sizes that --size and --shape
    give. With a range of sizes, each run has another shape. Equal ranges change together.
    """
    from inferd.cli import bench, offline
    from inferd.cli.sizes import SizeFlags

    file = offline.open_model(model, load_config(config, assignments))
    bench.bench(file, method, inputs, SizeFlags(sizes, shapes, values), seconds, as_json)


@commands.command()
@click.argument("address", required=False, metavar="[HOST:PORT|unix:PATH]")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with times in seconds.")
@_configurable
def status(address: str | None, as_json: bool, config: Path | None, assignments: tuple[str, ...]) -> None:
    """Show a running daemon's models, with their placement, rate, latency and last error.

    Its address, token and certificate are taken from the config.
    """
    from inferd.cli.status import show_status

    flags = {"server": {"listen": address}} if address else None
    show_status(load_config(config, assignments, flags).server, as_json)


@commands.command()
@click.argument("directory", type=_PATH, required=False, metavar="[DIR]")
@_configurable
def doctor(directory: Path | None, config: Path | None, assignments: tuple[str, ...]) -> None:
    """Check this machine's cores, memory, drivers and permissions, and name the fix for what is amiss.

    It fails only for what would keep a model from being served.
    """
    from inferd.cli.doctor import doctor

    flags = {"repository": {"path": str(directory)}} if directory else None
    if not doctor(load_config(config, assignments, flags)):
        raise SystemExit(1)


@commands.command("check-config")
@click.argument("file", type=_PATH, required=False)
@click.option("--quiet", is_flag=True, help="Print only what is wrong.")
@_configurable
def check_config(file: Path | None, quiet: bool, config: Path | None, assignments: tuple[str, ...]) -> None:
    """Check a config, and print the settings in force for each model, with where each comes from.

    FILE is the same as --config, and by default the service's.
    """
    from inferd.cli.check_config import check_config
    from inferd.cli.service_files import CONFIG

    if file and config:
        raise click.UsageError("give FILE or --config, and not both")
    check_config(read_sources(file or config or CONFIG, assignments), quiet)


@commands.command("install-service")
@click.option("--board", type=click.Choice(["pi5", "rk3588", "x86"]), help="Start from that board's config.")
@click.option("--root", type=_PATH, default="/", metavar="DIR", help="Write below DIR, as into an image.")
@click.option("--dry-run", is_flag=True, help="Only say what would be done.")
@click.option("--uninstall", is_flag=True, help="Stop the service, and remove what is as it was written.")
def install_service(board: str | None, root: Path, dry_run: bool, uninstall: bool) -> None:
    """Write the systemd units, the config and the model directory, for this interpreter.

    It can be repeated, and never overwrites a file that was edited.
    """
    from inferd.cli.install_service import Installer

    installer = Installer(root.absolute(), dry_run)
    if uninstall:
        installer.uninstall()
    else:
        installer.install(board)
