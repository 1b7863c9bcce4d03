"""HTTP itself: framing, limits and slow clients, on bare sockets."""

import gzip
import http.client
import json
import socket
import time
import zlib
from contextlib import ExitStack

import numpy as np
import pytest

from support.daemon import eventually, put, request_of, serving
from support.models import adder

BODY = json.dumps(request_of(1, 2)).encode()


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("strict")
    put(scratch / "models/m.onnx", adder(1))
    limits = "server.client_timeout=1", "server.max_connections=8", "server.max_request_size=20MB"
    with serving(scratch / "models", scratch, *limits) as daemon:
        yield daemon


def head(*lines, length=None, version="1.1"):
    lines = [f"POST /v2/models/m/infer HTTP/{version}", "Host: localhost", *lines]
    return "\r\n".join([*lines, *[f"Content-Length: {length}"] * (length is not None), "", ""]).encode()


class Client:
    def __init__(self, daemon, *pieces):
        self.socket = socket.create_connection(("127.0.0.1", daemon.port), timeout=20)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file = self.socket.makefile("rb")
        for piece in pieces:
            self.socket.sendall(piece)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def reply(self):
        """The status, and the outputs' data or the error."""
        status, self.headers = int(self.file.readline().split()[1]), http.client.parse_headers(self.file)
        body = json.loads(self.file.read(int(self.headers.get("Content-Length", 0))) or b"{}")
        return status, body["outputs"][0]["data"] if "outputs" in body else body.get("error")


def test_a_request_may_be_cut_anywhere(strict):
    whole = head(length=len(BODY)) + BODY
    with Client(strict) as client:
        for cut in range(1, len(whole)):
            client.socket.sendall(whole[:cut])
            time.sleep(0.002)
            client.socket.sendall(whole[cut:])
            assert client.reply() == (200, [2, 3])


def test_pipelined_requests_of_any_size_are_answered_in_order(strict):
    sizes = [1, 9000, 2, 3, 100_000, 1, *[2] * 300]
    bodies = [json.dumps(request_of(*[number] * size)).encode() for number, size in enumerate(sizes)]
    with Client(strict, b"\r\n".join(head(length=len(body)) + body for body in bodies)) as client:
        assert [client.reply() for _ in sizes] == [(200, [number + 1] * size) for number, size in enumerate(sizes)]


@pytest.mark.parametrize("upgrade", [(), ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c")], ids=["", "as Java"])
def test_chunked_and_counted_bodies(strict, upgrade):
    chunks = b"".join(b"%x;note\r\n%b\r\n" % (len(part), part) for part in (BODY[:7], BODY[7:])) + b"0\r\nA: b\r\n\r\n"
    with Client(strict) as client:
        for request in (
            head("Transfer-Encoding: chunked", *upgrade) + chunks,
            head(*upgrade, length=len(BODY)) + BODY,
        ) * 2:
            client.socket.sendall(request)
            assert client.reply() == (200, [2, 3])


def test_a_client_that_asks_first_is_told_to_go_on_or_refused(strict):
    with Client(strict, head("Expect: 100-continue", length=len(BODY))) as client:
        assert client.reply() == (100, None)
        client.socket.sendall(BODY)
        assert client.reply() == (200, [2, 3])
    with Client(strict, head("Expect: 100-continue", length=10**12)) as client:
        assert (client.reply()[0], client.file.read()) == (413, b"")


def test_version_1_0_closes_unless_it_asks_not_to_and_head_has_no_body(strict):
    with Client(strict, head("Connection: keep-alive", length=len(BODY), version="1.0"), BODY) as client:
        assert (client.reply(), client.headers["Connection"]) == ((200, [2, 3]), "keep-alive")
        client.socket.sendall(b"HEAD /v2/health/live HTTP/1.0\r\n\r\n")
        reply_head, end, body = client.file.read().partition(b"\r\n\r\n")
        assert (b"Content-Length: 13" in reply_head.split(b"\r\n"), end, body) == (True, b"\r\n\r\n", b"")


@pytest.mark.parametrize(
    ("request_bytes", "status", "message"),
    [
        (b"\x16\x03\x01\x02\x00", 400, "not valid HTTP"),
        (b"GET / HTTP/1.1\nHost: localhost\n\n", 400, "not valid HTTP"),
        (head("Content-Length: 1", length=2), 400, "not valid HTTP"),
        (head("Transfer-Encoding: chunked", length=2), 400, "not valid HTTP"),
        (head("Content-Length: -1"), 400, "not valid HTTP"),
        (head("Transfer-Encoding: gzip, chunked"), 400, "expected chunked"),
        (head("Transfer-Encoding: chunked") + b"xyz\r\n", 400, "not valid HTTP"),
        (head("A: " + "b" * 40_000), 431, "over 32768 bytes"),
        (head(*["A: " + "b" * 100] * 400), 431, "over 32768 bytes"),
        (head(*["A: " + "b" * 100] * 400)[:-2], 431, "over 32768 bytes"),
        (head("Content-Length: 1", length=2) + bytes(5_000_000), 400, "not valid HTTP"),
        (head(version="2.0"), 505, "HTTP/1.1"),
        (b"POST /v2/mod", 408, "server.client_timeout"),
        (head(length=99) + b"{", 408, "server.client_timeout"),
    ],
    ids=range(14),
)
def test_what_cannot_be_read_gets_an_error_and_the_end(strict, request_bytes, status, message):
    with Client(strict, request_bytes) as client:
        got, error = client.reply()
        assert (got, message in error, client.file.read()) == (status, True, b"")
    assert not {"WARNING", "ERROR"} & set(strict.log.split())


@pytest.mark.parametrize(
    "line",
    [
        "CONNECT localhost:80",
        "OPTIONS *",
        "GET http://localhost:99999/v3",
        "GET http://[::1/v3",
        "GET http://xn--/v3",
        "CONNECT xn--:80",
        "GET ftp://a:b@localhost/v3",
        "GET //v2",
        "GET /v2/models/%ff%00%0a",
        "POST /v1/vision/%ff?%ff=%",
    ],
)
def test_an_odd_target_gets_an_error_as_json(strict, line):
    with Client(strict, f"{line} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()) as client:
        status, error = client.reply()
        assert (status in (400, 404), bool(error)) == (True, True)


def test_a_damaged_request_gets_an_answer_and_is_never_our_fault(strict):
    random = np.random.default_rng(0)
    chunked = head("Transfer-Encoding: chunked", "Origin: http://localhost") + b"%x\r\n%b\r\n0\r\n\r\n" % (
        len(BODY),
        BODY,
    )
    for whole in [head("Expect: 100-continue", length=len(BODY)) + BODY, chunked] * 100:
        damaged = bytearray(whole)
        damaged[random.integers(len(whole))] = random.integers(256)
        with Client(strict, damaged) as client:
            assert client.reply()[0] in (100, 200, 400, 403, 404, 408)


def test_a_head_may_have_many_lines_within_its_limit(strict):
    with Client(strict, head(*["A: b"] * 5000, length=len(BODY)), BODY) as client:
        assert client.reply() == (200, [2, 3])


def test_a_chunk_that_breaks_while_its_route_waits_is_refused(strict):
    with Client(strict, head("Transfer-Encoding: chunked"), b"3\r\nabc\r\n") as client:
        eventually(lambda: strict.metric("held_bytes") == 3)
        client.socket.sendall(b"xyz\r\n")
        status, error = client.reply()
        assert (status, "not valid HTTP" in error, client.file.read()) == (400, True, b"")
    assert strict.metric("held_bytes") == 0


def test_a_client_that_leaves_within_its_body_gives_its_bytes_back(strict):
    with Client(strict, head(length=10**6), bytes(300_000)):
        eventually(lambda: strict.metric("held_bytes") == 300_000)
    eventually(lambda: strict.metric("held_bytes") == 0)


def test_a_request_for_a_websocket_is_answered_plainly_and_is_the_last(strict):
    upgrade = head("Connection: Upgrade", "Upgrade: websocket", length=len(BODY)) + BODY
    with Client(strict, upgrade + head(length=99)) as client:
        assert (client.reply(), client.headers["Connection"], client.file.read()) == ((200, [2, 3]), "close", b"")


def test_a_body_that_keeps_its_pace_and_an_idle_connection_outlast_the_timeout(strict):
    with Client(strict) as idle, Client(strict, head(length=len(BODY) + 40_000), BODY) as client:
        for _ in range(40):
            time.sleep(0.05)
            client.socket.sendall(b" " * 1000)
        assert client.reply() == (200, [2, 3])
        idle.socket.sendall(head(length=len(BODY)) + BODY)
        assert idle.reply() == (200, [2, 3])


def test_a_name_in_a_path_may_have_any_characters(strict):
    put(strict.models / "é{1}%2F+.onnx", adder(2))
    strict.entry("é{1}%2F+", "READY")
    assert strict.amount("é{1}%252F+") == 2


def test_replies_end_their_connections_from_the_start_of_a_drain(models, tmp_path):
    put(models / "m.onnx", adder(1))
    whole = head(length=len(BODY)) + BODY
    with serving(models, tmp_path, "server.drain_delay=600") as daemon, Client(daemon, whole) as client:
        assert (client.reply(), client.headers["Connection"]) == ((200, [2, 3]), None)
        daemon.process.terminate()
        daemon.logged("stopping")
        client.socket.sendall(whole)
        assert (client.reply(), client.headers["Connection"], client.file.read()) == ((200, [2, 3]), "close", b"")


def test_a_body_that_trickles_is_given_up(strict):
    with Client(strict, head(length=10**6)) as client:
        client.socket.setblocking(False)

        def is_answered():
            client.socket.send(b" ")
            return client.file.peek(1)

        eventually(is_answered)
        assert client.reply()[0] == 408


def test_a_client_that_does_not_read_its_reply_gives_its_bytes_back(strict):
    tensor = {"name": "x", "datatype": "FP32", "shape": [4_000_000], "parameters": {"binary_data_size": 16_000_000}}
    text = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    opening = head(f"Inference-Header-Content-Length: {len(text)}", length=len(text) + 16_000_000)
    with Client(strict, opening, text, bytes(16_000_000)) as client:
        assert client.file.readline().startswith(b"HTTP/1.1 200")
        eventually(lambda: strict.metric("held_bytes") == 0)


def test_idle_connections_make_way_and_busy_ones_do_not(models, tmp_path):
    with serving(models, tmp_path, "server.max_connections=4") as daemon, ExitStack() as stack:
        idle = [stack.enter_context(Client(daemon)) for _ in range(9)]
        assert daemon.get("/v2/health/live").status == 200
        assert idle[0].file.read() == b""
        for _ in range(4):
            busy = stack.enter_context(Client(daemon, b"GET /v2 HTTP/1.1\r\nHost: localhost\r\n\r\nGET /v"))
            assert busy.reply()[0] == 200
        with Client(daemon) as late:
            assert late.reply() == (503, "4 connections are busy (server.max_connections)")


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", gzip.compress),
        ("deflate", zlib.compress),
        ("GZIP", lambda x: gzip.compress(x[:9]) + gzip.compress(x[9:])),
    ],
)
def test_compressed_bodies_are_whole_and_bounded(strict, encoding, compress):
    values, headers = np.random.default_rng(0).integers(9, size=300_000), {"Content-Encoding": encoding}
    body = compress(json.dumps(request_of(*values.tolist())).encode())
    assert strict.infer("m", body, headers).data == (values + 1).tolist()
    assert strict.infer("m", body[:-3], headers).error == (
        400,
        "cannot read the body: its compressed data is cut short",
    )
    assert strict.infer("m", compress(bytes(10**8)), headers).status == 413
