"""A model's metadata, configuration and statistics, in Triton's terms."""

import time

from inferd.api.series import Series
from inferd.api.tensors import DATATYPES
from inferd.config.schema import Latest, VersionPolicy
from inferd.graph.model import Port
from inferd.repository import Catalog
from inferd.scheduling.served import ServedModel


def metadata(catalog: Catalog, name: str, model: ServedModel, method: str) -> dict[str, object]:
    def described(port: Port) -> dict[str, object]:
        return {"name": port.name, "datatype": DATATYPES.encode(port.dtype), "shape": port.published_shape}

    signature = model.description.methods[method]
    return {
        "name": name,
        "versions": [str(version) for version in sorted(catalog.versions(model.name))],
        "platform": model.description.platform,
        "inputs": [*map(described, signature.inputs)],
        "outputs": [*map(described, signature.outputs)],
    }


def max_batch_size(catalog: Catalog, model: ServedModel, method: str) -> int:
    """0 unless the first axis of every tensor is free, and has been declared a batch."""
    if model.batching.get(method, "") is None:
        size = model.settings.max_batch
    elif not (size := triton.max_batch_size if (triton := catalog.side_files.triton.get(model.name)) else 0):
        return 0
    signature = model.description.methods[method]
    return (
        size
        if signature.inputs and all(port.shape[:1] == (None,) for port in signature.inputs + signature.outputs)
        else 0
    )


def configuration(catalog: Catalog, name: str, model: ServedModel, method: str) -> dict[str, object]:
    """perf_analyzer takes the mere presence of a kind of batching for its use."""
    signature, settings, rows = (
        model.description.methods[method],
        model.settings,
        max_batch_size(catalog, model, method),
    )

    def described(port: Port) -> dict[str, object]:
        dims = port.published_shape[bool(rows) :]
        return {"name": port.name, "data_type": f"TYPE_{DATATYPES.encode(port.dtype)}", "dims": dims}

    view = {
        "name": name,
        "platform": model.description.platform,
        "backend": "inferd",
        "version_policy": _version_policy(settings.versions),
        "max_batch_size": rows,
        "input": [*map(described, signature.inputs)],
        "output": [*map(described, signature.outputs)],
    }
    if signature.state:
        view["sequence_batching"] = {"max_sequence_idle_microseconds": round(settings.sequence_timeout * 1e6)}
    elif model.batching.get(method, "") is None:
        view["dynamic_batching"] = {"max_queue_delay_microseconds": round(settings.batch_delay * 1e6)}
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
