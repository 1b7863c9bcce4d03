"""Frigate's detector socket, with a client of our own. `make test-frigate` runs Frigate's."""

import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import zmq

from inferd.config import load_config
from inferd.protocols.frigate import wire
from inferd.protocols.peers import is_allowed
from running import free_port
from support.daemon import INFERD, eventually, put, serving
from support.frigate import ON_A_FREE_PORT, connected, endpoint_of, frame_of, parts_of
from support.heads import CENTRED, CORNERS, FORMS, SCORE, SIZE, UNITS, table
from support.models import adder
from support.vision import HEIGHT, WIDTH, assert_finds, fixed_model, onnx_detector, picture, saved

MAX_SIZE = 2**20
CLONE_NEWNET = 0x40000000
FRAME = frame_of(picture((WIDTH, HEIGHT), (40, 32, 120, 64)), (WIDTH, HEIGHT))
FOUND = [[1, 0.9, 0.25, 0.25, 0.5, 0.75], [0, 0.6, 0.25, 0.25, 0.5, 0.75]]
#: For each stand-in, this is Frigate's model type and the type of its frames.
TYPES = {
    "ssd": ("ssd", "uint8"),
    "v8": ("yologeneric", "float32"),
    "heads": ("yologeneric", "float32"),
    "yolox": ("yolox", "float32"),
    "nas flat": ("yolonas", "uint8"),
    "d-fine": ("dfine", "float32"),
}
EDGES = (CORNERS / UNITS)[[1, 0, 3, 2]]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("frigate")
    files = {f"{name}.onnx": FORMS[name][1] for name in TYPES}
    logits = table(30, 7, *np.log([0.1, 0.05, 0.75, 0.1]))
    files["rf.onnx"] = fixed_model({"dets": table(30, 7, *CENTRED / UNITS), "labels": logits}, shape=(1, 3, 64, 96))
    files |= {"yolo.onnx": onnx_detector(), "broken.onnx": b"no model", "adder.onnx": adder(1)}
    files |= {"one/model.onnx": onnx_detector(shape=("n", 3, "h", "w")), "two/1/model.onnx": adder(2)}
    files |= {"three/1/best v2.onnx": onnx_detector("end2end")}
    for name, content in files.items():
        put(scratch / "models" / name, content)
    settings = [f"server.max_request_size={MAX_SIZE}", "server.client_timeout=1", "models.yolo.queue=newest"]
    with serving(scratch / "models", scratch, ON_A_FREE_PORT, *settings, "models.one.max_batch=4") as running:
        yield running


@pytest.fixture
def client(daemon):
    with connected(endpoint_of(daemon), "yolo.onnx") as connection:
        yield connection


def assert_detects(client):
    np.testing.assert_allclose(client.detect(FRAME), FOUND, atol=1e-6)


@pytest.mark.parametrize("name", ["yolo.onnx", "yolo", "one.onnx", "best v2.onnx"])
def test_the_name_of_frigate_s_file_finds_the_model(daemon, name):
    with connected(endpoint_of(daemon), name) as client:
        assert_detects(client)


@pytest.mark.parametrize("name", TYPES)
def test_frigate_s_model_type_is_all_that_a_model_needs(daemon, name):
    model_type, dtype = TYPES[name]
    shape = (1, *SIZE[::-1], 3) if name == "ssd" else (1, 3, *SIZE[::-1])
    with connected(endpoint_of(daemon), f"{name}.onnx") as client:
        np.testing.assert_allclose(client.detect(np.zeros(shape, dtype), model_type), [[1, SCORE, *EDGES]], atol=1e-6)


def test_rf_detr_is_read_as_frigate_reads_it_and_keeps_its_own_reading_for_pictures(daemon):
    with connected(endpoint_of(daemon), "rf.onnx") as client:
        found = client.detect(np.zeros((1, 3, 64, 96), np.float32), "rfdetr")
    np.testing.assert_allclose(found, [[1, SCORE, *EDGES]], atol=1e-6)
    assert "set models.rf.image.decoder" in daemon.predict("rf", saved(picture())).error[1]


def test_detectors_and_models_share_the_socket_and_count_in_the_metrics(daemon):
    def watch(name, left):
        frame = frame_of(picture((WIDTH, HEIGHT), (left, 32, 120, 64)), (WIDTH, HEIGHT))
        with connected(endpoint_of(daemon), name) as client:
            return {round(client.detect(frame)[0, 3] * WIDTH) for _ in range(15)}

    before = daemon.metric("requests_total", model="yolo", status="200")
    with ThreadPoolExecutor(6) as pool:
        seen = pool.map(watch, ["yolo.onnx", "one.onnx"] * 3, range(10, 70, 10))
        assert_finds(daemon.predict("one", saved(picture())).predictions)
        assert list(seen) == [{left} for left in range(10, 70, 10)]
    assert daemon.metric("requests_total", model="yolo", status="200") == before + 45


def test_a_detector_keeps_its_model_when_another_gets_a_file_of_that_name(daemon):
    with connected(endpoint_of(daemon), "best v2.onnx") as client:
        put(daemon.models / "four/1/best v2.onnx", adder(4))
        daemon.entry("four", "READY")
        assert_detects(client)
    shutil.rmtree(daemon.models / "four")


def test_an_upload_is_refused_and_the_log_says_what_to_copy_where(daemon, client):
    before = sorted(daemon.models.rglob("*"))
    assert client.ask("new\n.onnx") == (False, False)
    reply = json.loads(client.exchange(b'{"model_data": true, "model_name": "../new.onnx"}', onnx_detector()[:9999]))
    assert (reply["model_saved"], reply["model_loaded"]) == (False, False)
    assert f"copy 'new\\n.onnx', which is Frigate's model.path, to {daemon.models}" in daemon.log
    assert f"uploads are not taken: copy '../new.onnx', which is Frigate's model.path, to {daemon.models}" in daemon.log
    assert sorted(daemon.models.rglob("*")) == before


def test_a_model_that_is_broken_or_in_doubt_is_named_in_the_log(daemon, client):
    assert client.ask("broken.onnx") == (True, False)
    assert "Frigate asks for 'broken.onnx', and model 'broken' is unavailable" in daemon.log
    assert client.ask("model.onnx") == (False, False)
    assert "the models ['one', 'two'] all have a file 'model.onnx'" in daemon.log


@pytest.mark.parametrize(
    ("name", "parts", "message"),
    [
        ("yolo", [b"\xff{"], "the header is not Frigate's"),
        ("yolo", [b""], "the header is not Frigate's"),
        ("yolo", [b"[" * 5000], "of at most 4096 bytes"),
        ("yolo", [b'{"model_request": true}'], "has no model_name"),
        ("yolo", parts_of(FRAME)[:1], "and then one tensor"),
        ("yolo", [parts_of(FRAME)[0], b"123"], "has 245760 bytes, and not 3"),
        ("yolo", parts_of(FRAME, "yolo"), "model_type"),
        ("yolo", parts_of(FRAME.astype(object)), "dtype"),
        ("yolo", parts_of(FRAME.transpose(0, 2, 3, 1)), "input_tensor to nchw, width to 160 and height to 128"),
        ("yolo", parts_of(FRAME.astype(np.uint8)), "set Frigate's input_dtype to float"),
        ("yolox", parts_of(FRAME[..., :64, :96], "ssd"), "set Frigate's model_type to yolo-generic or yolox"),
        ("adder", parts_of(FRAME), "takes no picture"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_message_gets_a_reply_and_a_log_line(daemon, client, name, parts, message):
    with connected(endpoint_of(daemon), name) as other:
        assert message in (text := other.refusal(*parts))
        assert text in daemon.log
        assert other.ask("yolo.onnx") == (True, True)
        assert_detects(other)
    assert_detects(client)


def test_no_refusal_has_the_size_of_a_table():
    assert 480 not in {len(wire.refusal("x" * length)) for length in range(500)}


@pytest.mark.parametrize(("size", "count"), [(MAX_SIZE + 1, 1), (2**30, 1), (MAX_SIZE // 2, 3), (MAX_SIZE, 4096)])
def test_an_oversized_message_gets_a_reply_long_before_its_end(daemon, client, size, count):
    with connected(endpoint_of(daemon), "yolo.onnx") as other:
        with other.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as ends:
            text = other.refusal(parts_of(FRAME)[0], *[np.zeros(size, np.uint8)] * count)
            # libzmq can abort if a socket is closed just as it loses a connection with parts left to send.
            # Three parts may arrive whole, and their connection then stays.
            ends.poll(500 if count == 3 else 60_000)
            other.socket.disable_monitor()
        assert f"over {MAX_SIZE} bytes (server.max_request_size)" in text
        assert text in daemon.log
    assert_detects(client)
    eventually(lambda: daemon.metric("held_bytes") == 0)


def raw_connection(daemon):
    host, port = endpoint_of(daemon).removeprefix("tcp://").split(":")
    return socket.create_connection((host, port), timeout=60)


def test_a_browser_s_request_and_a_message_that_stalls_are_cut_off(daemon, client):
    with raw_connection(daemon) as browser, raw_connection(daemon) as slow:
        browser.recv(1)  # libzmq has accepted it, and the daemon learns that before it takes the next frame.
        assert_detects(client)
        browser.sendall(b"POST / HTTP/1.1\r\nHost: localhost\r\n\r\n" + b"x" * 999)
        assert b"is not ZeroMQ's" in browser.makefile("rb").read()
        greeting = b"\xff" + bytes(8) + b"\x7f\x03\x00NULL".ljust(55, b"\0")
        ready = b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03REQ"
        slow.sendall(greeting + ready)
        answer = b""
        while b"READY" not in answer:
            answer += slow.recv(999)
        slow.sendall(b"\x01\x00\x02" + (99_999).to_bytes(8) + bytes(9999))
        assert b"server.client_timeout" in slow.makefile("rb").read()
    assert_detects(client)


def test_a_swap_and_a_restart(models, tmp_path):
    """A restarted daemon does not know the connection's model. Any reply would keep Frigate from asking again."""
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    put(models / "yolo.onnx", onnx_detector())
    with ExitStack() as clients:
        with serving(models, tmp_path, f"frigate.listen={endpoint}", wait=False) as daemon:
            client = clients.enter_context(connected(endpoint, "yolo.onnx"))  # The reply waits for the load.
            assert_detects(client)
            put(models / ".new", FORMS["v8"][1])
            (models / ".new").replace(models / "yolo.onnx")
            eventually(lambda: b"width to 96" in client.exchange(*parts_of(FRAME)))
            assert len(client.detect(FRAME[..., :64, :96])) == 1
        with serving(models, tmp_path, f"frigate.listen={endpoint}") as daemon:
            client.socket.send_multipart(parts_of(FRAME[..., :64, :96]))
            daemon.logged("has named no model yet")
            with connected(endpoint, "yolo.onnx") as again:
                assert len(again.detect(FRAME[..., :64, :96])) == 1
            assert not client.socket.poll(0)


def test_a_frame_that_frigate_gives_up_on_is_dropped_and_connections_are_bounded(models, tmp_path):
    put(models / "yolo.onnx", onnx_detector())
    with serving(models, tmp_path, ON_A_FREE_PORT, "server.max_connections=2") as daemon:
        endpoint = endpoint_of(daemon)
        with connected(endpoint, "yolo.onnx") as client:
            with connected(endpoint, kind=zmq.DEALER) as impatient:
                assert impatient.ask("yolo.onnx") == (True, True)
                with raw_connection(daemon) as third:
                    assert b"server.max_connections" in third.makefile("rb").read()
                for worker in (workers := daemon.children("worker")):
                    os.kill(worker, signal.SIGSTOP)
                impatient.socket.send_multipart(parts_of(FRAME))
                assert "must wait for each reply" in impatient.refusal(*parts_of(FRAME))
            daemon.logged("gave up waiting for 'yolo.onnx': if that goes on, raise its request_timeout_ms")
            for worker in workers:
                os.kill(worker, signal.SIGCONT)
            assert_detects(client)
        assert daemon.metric("requests_total", model="yolo", status="499") == 1


def test_it_is_off_by_default(models, tmp_path):
    with serving(models, tmp_path) as daemon:
        assert "tcp://" not in daemon.log
        assert "zmq" not in (tmp_path / f"/proc/{daemon.process.pid}/maps").read_text()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("frigate.listen=tcp://*:5555", "others can reach tcp://0.0.0.0:5555, and Frigate's protocol has no token"),
        ("frigate.listen=ipc:///tmp/detector", "expected tcp://HOST:PORT"),
        ('frigate.allowed_peers=["nvr.local"]', 'expected addresses such as "192.168.1.20"'),
    ],
)
def test_another_address_needs_a_list_of_peers(models, setting, message):
    for command in (["serve", models, "--listen=127.0.0.1:0"], ["check-config", "/dev/null"]):
        result = subprocess.run([INFERD, *command, f"--set={setting}"], capture_output=True, text=True, check=False)
        assert (result.returncode, message in result.stderr) == (1, True), result.stderr


def test_peers_are_addresses_or_ranges_and_this_machine_is_always_one():
    settings = load_config(None, ['frigate.allowed_peers=["192.0.2.7", "198.51.100.9/24", "2001:db8::/32"]']).frigate
    allowed = ["192.0.2.7", "::ffff:192.0.2.7", "198.51.100.200", "2001:db8::5", "127.0.0.1", "::1"]
    assert [host for host in [*allowed, "192.0.2.8", "2001:db9::1"] if is_allowed(settings, host)] == allowed


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="a network of its own needs root and iproute2")
def test_only_listed_peers_get_in_and_a_reload_can_take_one_off_the_list(models, tmp_path):
    def in_a_network_of_its_own():
        """Only this thread moves there, with the processes and the threads that it starts."""
        if ctypes.CDLL(None).unshare(CLONE_NEWNET):
            pytest.skip("network namespaces are not allowed here")
        for command in ("link set lo up", "address add 192.0.2.1/24 dev lo"):
            subprocess.run(["ip", *command.split()], check=True)
        put(tmp_path / "inferd.toml", b'[frigate]\nlisten = "tcp://*:5555"\nallowed_peers = ["192.0.2.7"]')
        with serving(models, tmp_path, "--config=inferd.toml") as daemon:
            with socket.create_connection(("192.0.2.1", 5555), 60, ("192.0.2.8", 0)) as stranger:
                assert b"frigate.allowed_peers" in stranger.makefile("rb").read()
            with connected("tcp://192.0.2.7:0;192.0.2.1:5555", "yolo.onnx") as client:
                assert_detects(client)
                put(tmp_path / "inferd.toml", b'[frigate]\nlisten = "tcp://*:5555"\nallowed_peers = ["192.0.2.8"]')
                daemon.process.send_signal(signal.SIGHUP)
                daemon.logged("has cut off 192.0.2.7: its address is not in frigate.allowed_peers")
            with connected("tcp://192.0.2.8:0;192.0.2.1:5555", "yolo.onnx") as client:
                assert_detects(client)

    put(models / "yolo.onnx", onnx_detector())
    with ThreadPoolExecutor(1) as thread:
        thread.submit(in_a_network_of_its_own).result()
