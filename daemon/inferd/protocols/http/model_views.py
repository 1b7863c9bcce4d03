"""A model's metadata, configuration and statistics, in Triton's terms."""

import time

from inferd.config.schema import Latest, VersionPolicy
from inferd.graph.model import Port
from inferd.graph.shapes import Shape
from inferd.modelfiles.interface import Interface, published
from inferd.repository.catalog import Catalog
from inferd.repository.version import Version
from inferd.server.series import Series
from inferd.server.validation import DATATYPES


def metadata(catalog: Catalog, name: str, version: Version, method: str) -> dict[str, object]:
    def described(port: Port) -> dict[str, object]:
        view: dict[str, object] = {
            "name": port.name,
            "datatype": DATATYPES.encode(port.dtype),
            "shape": port.published_shape,
        }
        return view | ({"quantization": port.quantization} if port.quantization else {})

    interface = version.metadata.interfaces[method]
    return {
        "name": name,
        "versions": [str(number) for number in sorted(catalog.versions(version.name))],
        "platform": version.description.platform,
        "inputs": [*map(described, interface.signature.inputs)],
        "outputs": [described(interface.signature.outputs[position]) for position in interface.default_outputs],
    }


def configuration(name: str, version: Version, method: str) -> dict[str, object]:
    """perf_analyzer takes the mere presence of a kind of batching for its use."""
    interface = version.metadata.interfaces[method]
    settings = version.settings
    signature = interface.signature
    triton = interface.config
    rows = version.max_batch_size(method, interface)

    view = {
        "name": name,
        "platform": version.description.platform,
        "backend": "inferd",
        "version_policy": _version_policy(settings.version_policy),
        "max_batch_size": rows,
        "input": [_input_view(interface, position, rows) for position in range(len(signature.inputs))],
        "output": [_output_view(interface, position, rows) for position in interface.default_outputs],
        "default_model_filename": triton.model_filename or "",
        "parameters": {key: {"string_value": value} for key, value in triton.parameters.items()},
    }
    if signature.state:
        view["sequence_batching"] = {"max_sequence_idle_microseconds": round(settings.sequence_timeout * 1e6)}
    elif version.max_rows(method) > 1:
        view["dynamic_batching"] = {"max_queue_delay_microseconds": round(settings.batch_delay * 1e6)}
    return view


def _input_view(interface: Interface, position: int, rows: int) -> dict[str, object]:
    port = interface.signature.inputs[position]
    reshape = interface.input_reshapes.get(position)
    layout = next((entry.format for entry in interface.config.inputs if entry.name == port.name), None)
    return _port_view(port, reshape.target if reshape else None, rows) | {"format": layout or "FORMAT_NONE"}


def _output_view(interface: Interface, position: int, rows: int) -> dict[str, object]:
    port = interface.signature.outputs[position]
    reshape = interface.output_reshapes.get(position)
    file = next((entry.label_filename for entry in interface.config.outputs if entry.name == port.name), None)
    return _port_view(port, reshape.source if reshape else None, rows) | {"label_filename": file or ""}


def _port_view(port: Port, model_shape: Shape | None, rows: int) -> dict[str, object]:
    """With a batch, the shapes leave it out."""
    first = 1 if rows else 0
    view: dict[str, object] = {
        "name": port.name,
        "data_type": f"TYPE_{DATATYPES.encode(port.dtype)}",
        "dims": port.published_shape[first:],
    }
    if model_shape is not None:
        view["reshape"] = {"shape": published(model_shape)[first:]}
    return view


def statistics(name: str, version: int, series: Series) -> dict[str, object]:
    """Nothing is timed apart for inputs and outputs, and there is no cache of replies."""

    def duration(count: int, seconds: float = 0) -> dict[str, int]:
        return {"count": count, "ns": round(seconds * 1e9)}

    done = series.requests[200]
    return {
        "name": name,
        "version": str(version),
        "last_inference": round((time.time() - time.monotonic() + series.recent[-1][0]) * 1e3) if series.recent else 0,
        "inference_count": series.rows,
        "execution_count": series.runs.total(),
        "inference_stats": {
            "success": duration(done, series.total.seconds),
            "fail": duration(series.requests.total() - done, series.failed_seconds),
            "queue": duration(done, series.queue.seconds),
            "compute_input": duration(done),
            "compute_infer": duration(done, sum(spent.seconds for spent in series.compute.values())),
            "compute_output": duration(done),
            "cache_hit": duration(0),
            "cache_miss": duration(0),
        },
        "batch_stats": [],
    }


def _version_policy(policy: VersionPolicy) -> dict[str, object]:
    if isinstance(policy, tuple):
        return {"specific": {"versions": policy}}
    return (
        {"all": {}}
        if policy == "all"
        else {"latest": {"num_versions": policy.latest if isinstance(policy, Latest) else 1}}
    )
