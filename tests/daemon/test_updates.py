"""The ways in which a new model arrives. None may promote a part of one, or disturb the one that is serving."""

import hashlib
import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from support.daemon import eventually, put, request_of, serving
from support.models import FIXTURES, adder, onnx_model
from support.stage import staged

ONLY_INOTIFY = "repository.rescan_interval=9999"
ELEMENTS = 2**14


def mean_adder(amount):
    """It adds the mean of its weights, so one that is read in part adds something else."""
    nodes = [helper.make_node("ReduceMean", ["w"], ["mean"]), helper.make_node("Add", ["x", "mean"], ["y"])]
    return onnx_model(nodes, {"x": [1]}, ["y"], {"w": np.full(ELEMENTS, amount, np.float32)})


def in_two_files(factor, amount, location="weights"):
    """The graph and the weights of a model that adds their product."""
    model = mean_adder(amount)
    model.graph.node[1].input[1] = "scaled"
    model.graph.node.insert(1, helper.make_node("Mul", ["mean", "factor"], ["scaled"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(factor), "factor"))
    weights = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(weights, location)
    content = weights.raw_data
    weights.ClearField("raw_data")
    return model.SerializeToString(), content


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def waits(daemon, text):
    eventually(lambda: any(text in entry.get("reason", "") for entry in daemon.index()))


def catch_up(daemon):
    """Returns once the daemon has acted on the changes so far, if it acts on them at all. Gives a new model's file.

    Loads run in the order in which they fall due. One new model may tie with those changes, but the next one cannot.
    """
    for _ in range(2):
        name = f"sentinel{len(list(daemon.models.glob('sentinel*')))}"
        put(path := daemon.models / f"{name}.onnx", adder(0))
        daemon.entry(name, "READY")
    return path


def is_watched(daemon, folder):
    """Whether the kernel lists the folder among the daemon's inotify watches."""
    for descriptor in Path(f"/proc/{daemon.process.pid}/fdinfo").iterdir():
        with suppress(OSError):  # A client's connection may have been closed since.
            if f" ino:{folder.stat().st_ino:x} " in descriptor.read_text():
                return True
    return False


OLD, NEW = (mean_adder(amount).SerializeToString() for amount in (1, 2))


@pytest.fixture
def live(models, tmp_path):
    """Serves `OLD` under steady traffic. The test must bring it to `NEW`, with nothing else seen in between."""
    put(models / "m/1/model.onnx", OLD)
    with serving(models, tmp_path, ONLY_INOTIFY) as daemon, daemon.traffic("m") as seen:
        yield daemon
        eventually(lambda: 2 in seen)
    assert seen == {1, 2}


def test_cp_rename_and_delete_then_create(models, tmp_path):
    def cp(content):
        put(tmp_path / "source", content)
        subprocess.run(["cp", tmp_path / "source", path], check=True)

    def rename(content):
        put(models / ".next", content)
        (models / ".next").rename(path)

    def delete_then_create(content):
        shutil.rmtree(path.parent)
        catch_up(daemon)
        put(path, content)

    def another_version(content):
        shutil.rmtree(path.parent)
        put(models / "m/2/model.onnx", content)

    put(path := models / "m/model.onnx", adder(0))
    with serving(models, tmp_path, ONLY_INOTIFY, "repository.removal_delay=60") as daemon, daemon.traffic("m") as seen:
        for amount, way in enumerate((cp, rename, delete_then_create, another_version), 1):
            way(adder(amount))
            eventually(lambda amount=amount: amount in seen)
    assert seen == {0, 1, 2, 3, 4}


@pytest.mark.parametrize(("version", "mode"), [(1, "wb"), (1, "r+b"), (2, "wb")], ids=["cp", "scp", "new"])
def test_a_stalled_copy(live, version, mode):
    (live.models / f"m/{version}").mkdir(exist_ok=True)
    with (live.models / f"m/{version}/model.onnx").open(mode, buffering=0) as file:
        file.write(NEW[: len(NEW) // 2])
        (live.models / "something else").touch()
        waits(live, "model.onnx is still open for writing")
        catch_up(live)
        file.write(NEW[len(NEW) // 2 :])
    assert "refused" not in live.log


@pytest.mark.skipif(os.geteuid(), reason="only root can give a file away")
def test_a_stalled_copy_by_another_user(models, tmp_path):
    put(models / "m.onnx", OLD)
    os.chown(models / "m.onnx", 12345, 12345)
    with serving(models, tmp_path, "repository.rescan_interval=0.1", unprivileged=True) as daemon:
        with (models / "m.onnx").open("r+b", buffering=0) as file:
            file.write(NEW[: len(NEW) // 2])
            waits(daemon, "m.onnx is still open for writing")
            assert daemon.amount("m") == 1
            file.write(NEW[len(NEW) // 2 :])
        subprocess.run(["touch", "-m", "--no-dereference", "--date=@0", models / "m.onnx"], check=True)  # opens nothing
        eventually(lambda: daemon.amount("m") == 2)


def test_a_copy_that_had_stalled_before_the_start_holds_up_nothing(models, tmp_path):
    put(models / "m/1/model.onnx", OLD)
    put(models / "m/2/model.onnx", OLD)
    with (models / "m/2/model.onnx").open("r+b", buffering=0) as file:
        file.write(NEW[: len(NEW) // 2])
        with serving(models, tmp_path) as daemon:
            assert (daemon.states("m"), daemon.amount("m")) == ({1: "READY", 2: "LOADING"}, 1)


@pytest.mark.parametrize("reserve", [os.ftruncate, lambda fd, size: os.posix_fallocate(fd, 0, size)])
def test_a_preallocated_file_that_is_filled_out_of_order(live, reserve):
    (path := live.models / "m/1/model.onnx").unlink()
    with path.open("wb", buffering=0) as file:
        reserve(file.fileno(), len(NEW))
        file.write(NEW[:8192])
        os.pwrite(file.fileno(), NEW[-8192:], len(NEW) - 8192)
    assert onnx.load(path).graph.initializer  # it parses
    waits(live, "model.onnx has bytes that were never written, from offset 8192")
    with path.open("r+b") as file:
        file.write(NEW)


def test_a_whole_file_that_is_stored_sparsely(models, tmp_path):
    put(tmp_path / "dense.onnx", mean_adder(0).SerializeToString())
    subprocess.run(["cp", "--sparse=always", tmp_path / "dense.onnx", models / "m.onnx"], check=True)
    with serving(models, tmp_path) as daemon:
        assert daemon.amount("m") == 0


@pytest.mark.skipif(not shutil.which("rsync"), reason="rsync is not installed")
@pytest.mark.parametrize("flags", [[], ["--inplace"], ["--inplace", "--preallocate"]], ids=str)
def test_a_slow_rsync(live, tmp_path, flags):
    put(tmp_path / "source/m/1/model.onnx", NEW)
    command = ["rsync", "--archive", "--ignore-times", "--bwlimit=48", *flags, f"{tmp_path}/source/", live.models]
    subprocess.run(command, check=True)


def test_ln_sfn_and_a_kubernetes_volume(models, tmp_path):
    def publish(amount):
        for name, content in zip(("model.onnx", "weights"), in_two_files(amount, amount), strict=True):
            put(models / f"volume/..{amount}/{name}", content)
        (models / "volume/..data_tmp").symlink_to(f"..{amount}")
        (models / "volume/..data_tmp").rename(models / "volume/..data")
        shutil.rmtree(models / f"volume/..{amount - 1}", ignore_errors=True)
        put(tmp_path / f"releases/{amount}/model.onnx", adder(amount))
        subprocess.run(["ln", "-sfn", tmp_path / f"releases/{amount}", tmp_path / "current"], check=True)

    publish(1)
    for name in ("model.onnx", "weights"):
        (models / "volume" / name).symlink_to(f"..data/{name}")
    (models / "linked").symlink_to(tmp_path / "current")
    with serving(models, tmp_path, ONLY_INOTIFY) as daemon:
        with daemon.traffic("volume") as of_volume, daemon.traffic("linked") as of_link:
            for amount in (2, 3):
                publish(amount)
                eventually(lambda amount=amount: amount**2 in of_volume and amount in of_link)
        assert (of_volume, of_link) == ({1, 4, 9}, {1, 2, 3})


def test_a_first_model_waits_for_its_weights(models, tmp_path):
    shutil.copy(FIXTURES / "pte_external_weights" / "model.pte", models / "m.pte")
    with serving(models, tmp_path, ONLY_INOTIFY) as daemon:
        assert "m.ptd does not exist" in daemon.entry("m", "UNAVAILABLE")["reason"]
        shutil.copy(FIXTURES / "pte_external_weights" / "model.ptd", models / "m.ptd")
        assert "reason" not in daemon.entry("m", "READY")


@pytest.mark.parametrize("before", ["nothing", "delete", "cut off"])
def test_a_new_graph_waits_for_its_weights(models, tmp_path, before):
    (graph, weights), path = in_two_files(2, 10), models / "m/model.onnx"
    for name, content in zip(("model.onnx", "weights"), in_two_files(1, 1), strict=True):
        put(models / "m" / name, content)
    with serving(models, tmp_path, ONLY_INOTIFY, "repository.removal_delay=60") as daemon, daemon.traffic("m") as seen:
        if before == "delete":
            path.unlink()
            catch_up(daemon)
        elif before == "cut off":
            put(path, graph[:30])
            waits(daemon, "truncated")
        put(path, graph)
        waits(daemon, "weights did not come with model.onnx")
        put(models / "m/weights", weights)
        eventually(lambda: 20 in seen)
    assert seen == {1, 20}


def test_weights_in_a_folder_of_their_own_that_are_slow_or_have_a_checksum(models, tmp_path):
    def arrive(factor, amount):
        graph, weights = in_two_files(factor, amount, "data/weights")
        put(models / "m/1/model.onnx", graph)
        return weights

    put(path := models / "m/1/data/weights", arrive(1, 1))
    with serving(models, tmp_path, ONLY_INOTIFY) as daemon, daemon.traffic("m") as seen:
        eventually(lambda: is_watched(daemon, path.parent))
        with path.with_name(".weights.aB3xYz").open("wb", buffering=0) as file:  # as rsync does
            file.write(arrive(3, 100))
            waits(daemon, "weights is still open for writing")
        path.with_name(".weights.aB3xYz").rename(path)
        eventually(lambda: 300 in seen)

        graph, weights = in_two_files(4, 1000, "data/weights")
        put(models / "m/1/model.sha256", f"{sha256(graph)}  model.onnx\n{sha256(weights)}  data/weights\n".encode())
        arrive(4, 1000)
        waits(daemon, f"model.sha256 asks for {sha256(weights)}")
        put(path, weights)
        eventually(lambda: 4000 in seen)
    assert seen == {1, 300, 4000}


def test_a_spare_file_does_not_stand_in_for_one_that_is_on_its_way_back(models, tmp_path):
    put(models / "m/model.onnx", OLD)
    put(models / "m/model_quantized.onnx", adder(777))
    with serving(models, tmp_path, ONLY_INOTIFY, "repository.removal_delay=60") as daemon, daemon.traffic("m") as seen:
        (models / "m/model.onnx").unlink()
        catch_up(daemon)
        put(models / "m/model.onnx", NEW)
        eventually(lambda: 2 in seen)
    assert seen == {1, 2}


def test_a_folder_that_cannot_be_read_keeps_serving(models, tmp_path):
    put(models / "m/1/model.onnx", OLD)
    with serving(models, tmp_path, "repository.removal_delay=0", unprivileged=True) as daemon:
        for folder in (models / "m/1", models):
            folder.chmod(0)
            daemon.logged(f"{folder.name}: Permission denied")
            assert daemon.amount("m") == 1
        next((tmp_path / "cache").glob("*.plan")).write_bytes(b"")
        assert daemon.infer("m", request_of(0)).status == 503
        for folder in (models, models / "m/1"):
            folder.chmod(0o755)
        eventually(lambda: daemon.amount("m") == 1)


def test_a_checksum_catches_a_copy_that_was_cut_off(live):
    put(live.models / "m/1/model.onnx.sha256", f"{sha256(NEW)}  model.onnx\n".encode())
    put(live.models / "m/1/model.onnx", mixed := NEW[: len(NEW) // 2] + OLD[len(NEW) // 2 :])
    waits(live, f"model.onnx has the SHA-256 {sha256(mixed)}, and model.onnx.sha256 asks for {sha256(NEW)}")
    put(live.models / "m/1/model.onnx", NEW)


def test_the_same_bytes_cause_no_reload(live):
    put(live.models / "m/1/model.onnx", b"broken")
    waits(live, "still serving the files as they were")
    put(live.models / "m/1/model.onnx", OLD)
    put(live.models / "m/1/model.onnx.sha256", sha256(OLD).encode())
    catch_up(live)
    eventually(lambda: "reason" not in live.entry("m", "READY"))
    assert live.metric("model_loads_total", model="m", outcome="ready") == 1
    put(live.models / "m/2/model.onnx", NEW)


@pytest.mark.parametrize("way", ["in place", "beside", "instead"])
def test_a_broken_version_is_reported_once_and_the_old_one_serves_also_after_restarts(models, tmp_path, way):
    put(models / "m/1/model.onnx", OLD)
    for start in range(3):
        with serving(models, tmp_path, "repository.rescan_interval=0.05", "repository.removal_delay=0.5") as daemon:
            if not start:
                put(models / f"m/{1 if way == 'in place' else 2}/model.onnx", NEW[:999])
                shutil.rmtree(models / "m/1") if way == "instead" else None
                waits(daemon, "truncated")
                (sentinel := catch_up(daemon)).unlink()  # Its removal delay ends after that of version 1.
                daemon.logged(f"{sentinel.stem}: version 1 is unloaded")
            assert (daemon.amount("m"), daemon.states("m")[1], daemon.log.count("is refused")) == (1, "READY", 1)
            assert (daemon.metric("model_failed"), daemon.metric("model_loads_total", outcome="refused")) == (1, 1)


def test_a_model_that_was_removed_does_not_come_back_from_the_cache(models, tmp_path):
    put(models / "m.onnx", OLD)
    with serving(models, tmp_path, "repository.removal_delay=0") as daemon:
        (models / "m.onnx").unlink()
        eventually(lambda: b"m.onnx" not in next((tmp_path / "cache").glob("*.served")).read_bytes())
    put(models / "m.onnx", b"broken")
    with serving(models, tmp_path) as daemon:
        assert daemon.states("m") == {1: "UNAVAILABLE"}


def mapped_plans(daemon):
    return {target for target in daemon.kernel_view.descriptors() if target.endswith(".plan")}


def test_the_new_version_is_warm_first_and_the_old_one_finishes_its_requests_and_then_goes(tmp_path):
    with staged(tmp_path, ["m/1/model"]) as stage:
        daemon, (old_plan,) = stage.daemon, mapped_plans(stage.daemon)
        replies = [stage.occupy("m", 10)]
        stage.order(0, "wait")  # the warm-up's input
        put(daemon.models / "m/2/model.onnx", adder(2))
        eventually(lambda: len(daemon.children("worker")) == 2)
        replies.append(stage.queue("m", 20))
        stage.release(0)
        daemon.entry("m", "READY")
        replies.append(stage.queue("m", 30))
        stage.release(10)
        answers = [(reply.result().json["model_version"], reply.result().data) for reply in replies]
        assert answers == [("1", [11]), ("1", [21]), ("2", [32])]
        eventually(lambda: old_plan not in mapped_plans(daemon))


def test_unload_first_makes_requests_wait_and_brings_the_old_version_back_if_it_must(tmp_path):
    with staged(tmp_path, ["m/1/model"], "defaults.unload_first=true") as stage:
        daemon, (old_plan,) = stage.daemon, mapped_plans(stage.daemon)
        assert stage.send("m", 10, 10).result().data == [11, 11]
        stage.order(0, "wait")
        put(daemon.models / "m/2/model.onnx", adder(2))
        eventually(lambda: len(daemon.children("worker")) == 2)
        assert not any(old_plan in Path(f"/proc/{pid}/maps").read_text() for pid in daemon.children("worker"))
        waiting = stage.queue("m", 20)
        stage.release(0)
        assert waiting.result().data == [22]

        stage.order(0, "crash")
        put(daemon.models / "m/3/model.onnx", adder(3))
        daemon.logged("version 3 is refused")
        shutil.rmtree(daemon.models / "m/3")
        stage.release(0)
        assert stage.send("m/versions/2", 30).result().data == [32]


def test_load_waits_for_the_files_as_they_are_and_not_for_a_load_that_was_under_way(tmp_path):
    with staged(tmp_path, ["m"]) as stage:
        daemon = stage.daemon
        stage.order(0, "wait")
        put(daemon.models / "m.onnx", adder(2))
        eventually(lambda: len(mapped_plans(daemon)) == 2)
        put(daemon.models / "m.onnx", adder(3))
        loading = stage.clients.submit(daemon.request, "POST", "/v2/repository/models/m/load")
        time.sleep(0.5)  # The fault shows only if the request's own scans end before the first load does.
        stage.release(0)
        assert (loading.result().status, daemon.amount("m")) == (200, 3)


def layer(amount):
    nodes, weights = [helper.make_node("MatMul", ["x", "w"], ["y"])], {"w": np.full((512, 512), amount, np.float32)}
    return onnx_model(nodes, {"x": [1, 512]}, ["y"], weights).SerializeToString()


def test_the_memory_budget_refuses_a_load_with_the_figures_until_there_is_room(models, tmp_path):
    for name in "ab":
        put(models / f"{name}.onnx", layer(1))
    settings = ("repository.memory_budget=1.5MiB", "scheduler.workers=1", "models.b.unload_first=true")
    with serving(models, tmp_path, *settings, "repository.removal_delay=0") as daemon:
        assert daemon.entry("b", "UNAVAILABLE")["reason"] == (
            "it needs 1.0 MiB (1.0 MiB of weights and 6.0 KiB of activations), and the loaded models hold 1.0 MiB of "
            "1.5 MiB (repository.memory_budget)"
        )
        put(models / "a.onnx", layer(2))
        waits(daemon, "it would fit with unload_first")
        (models / "a.onnx").unlink()
        daemon.entry("b", "READY")
        put(models / "b.onnx", layer(3))
        eventually(lambda: daemon.infer("b", request_of(*[1] * 512, shape=[1, 512])).data[0] == 3 * 512)


def test_a_version_whose_files_were_removed_makes_way_for_one_that_lacked_memory(models, tmp_path):
    put(models / "m/1/model.onnx", layer(1))
    settings = ("repository.memory_budget=1.5MiB", "scheduler.workers=1", "repository.removal_delay=0.2")
    with serving(models, tmp_path, *settings) as daemon:
        put(models / "m/2/model.onnx", layer(2))
        waits(daemon, "repository.memory_budget")
        shutil.rmtree(models / "m/1")
        eventually(lambda: daemon.states("m") == {2: "READY"})
