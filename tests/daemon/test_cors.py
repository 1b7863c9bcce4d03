"""Web pages from `server.allowed_hosts` may call the daemon, and no others."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from inferd.config.schema import Server
from inferd.protocols.http.access import Gate
from support.browser import chromium_page
from support.daemon import put, request_of, serving
from support.models import adder

ALLOWED = "http://localhost:8123"
OTHERS = ["http://other.example", "http://localhost.example", "http://127.0.0.1:1", "http://*", "null", "", "http://é"]
BEARER = {"Authorization": "Bearer sesame"}
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
#: It sends a compressed binary tensor, and so uses every header that a preflight must allow.
INFER = """async ([port, token]) => {
    const packed = new Blob([new Float32Array([1, 2])]).stream().pipeThrough(new CompressionStream("gzip"));
    const headers = {"Authorization": `Bearer ${token}`, "Content-Type": "application/octet-stream",
                     "Content-Encoding": "gzip", "Inference-Header-Content-Length": "0"};
    const request = {method: "POST", headers, body: await new Response(packed).arrayBuffer()};
    const reply = await fetch(`http://127.0.0.1:${port}/v2/models/m/infer`, request).catch(() => null);
    if (!reply?.ok) return reply ? reply.status : "blocked";
    const length = Number(reply.headers.get("Inference-Header-Content-Length"));
    return [...new Float32Array((await reply.arrayBuffer()).slice(length))];
}"""
#: A browser sends this one without a preflight, and only hides the reply.
UNLOAD = """port => fetch(`http://127.0.0.1:${port}/v2/repository/models/m/unload`, {method: "POST", mode: "no-cors"})
    .then(() => "sent")"""


def serving_an_adder(scratch, *settings):
    put(scratch / "models/m.onnx", adder(1))
    put(scratch / "token", b"sesame")
    return serving(scratch / "models", scratch, *settings)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    settings = 'server.allowed_hosts=["localhost"]', "server.token_file=token"
    with serving_an_adder(tmp_path_factory.mktemp("guarded"), *settings) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def any_host(tmp_path_factory):
    with serving_an_adder(tmp_path_factory.mktemp("any_host"), 'server.allowed_hosts=["*", "", "null"]') as daemon:
        yield daemon


@pytest.fixture
def site_port(tmp_path):
    put(tmp_path / "index.html", b"<title>A site</title>")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as site:
        threading.Thread(target=site.serve_forever).start()
        yield site.server_port
        site.shutdown()


@pytest.mark.parametrize(
    ("entry", "admitted"),
    [
        ("Dash.Local", [True, True, True, False]),
        ("dash.local:8123", [True, False, True, False]),
        ("http://dash.local:8123/", [True, False, False, False]),
        ("http://dash.local", [False, True, False, False]),
        ("fd00::1", [False, False, False, True]),
        ("[fd00::1]:8123", [False, False, False, True]),
        ("http://*", [False, False, False, False]),
    ],
)
def test_an_entry_with_a_scheme_or_a_port_admits_only_pages_that_have_it(entry, admitted):
    origins = ["http://dash.local:8123", "http://dash.local", "https://dash.local:8123", "http://[fd00::1]:8123"]
    assert [*map(Gate(Server(allowed_hosts=(entry,))).allows_page, origins)] == admitted


def test_a_preflight_needs_no_token(guarded):
    reply = guarded.request("OPTIONS", "/v2/models/m/infer", headers=PREFLIGHT | {"Origin": ALLOWED})
    assert (reply.status, reply.body, reply.headers["Access-Control-Allow-Origin"]) == (200, b"", ALLOWED)
    assert "POST" in reply.headers["Access-Control-Allow-Methods"]
    assert set(reply.headers["Access-Control-Allow-Headers"].split(", ")) == {
        "Authorization",
        "Content-Encoding",
        "Content-Type",
        "Inference-Header-Content-Length",
    }
    assert guarded.request("POST", "/v2/repository/index", headers=PREFLIGHT | {"Origin": ALLOWED}).status == 401


@pytest.mark.parametrize(
    ("model", "body", "headers", "status"),
    [("m", request_of(1), BEARER, 200), ("m", b"{", BEARER, 400), ("m", b"", {}, 401), ("none", b"", BEARER, 404)],
)
def test_an_allowed_page_may_read_replies_and_errors(guarded, model, body, headers, status):
    reply = guarded.infer(model, body, headers | {"Origin": ALLOWED})
    assert (reply.status, reply.headers["Vary"]) == (status, "Origin")
    assert reply.headers["Access-Control-Allow-Origin"] == ALLOWED
    assert reply.headers["Access-Control-Expose-Headers"] == "Inference-Header-Content-Length"


@pytest.mark.parametrize("origin", OTHERS)
def test_other_pages_get_no_cors_headers(guarded, any_host, origin):
    replies = [
        guarded.request("OPTIONS", "/v2/models/m/infer", headers=PREFLIGHT | {"Origin": origin}),
        guarded.infer("m", request_of(1), BEARER | {"Origin": origin}),
        any_host.request("OPTIONS", "/v2/models/m/infer", headers=PREFLIGHT | {"Origin": origin}),
        any_host.infer("m", request_of(1), {"Origin": origin}),
    ]
    assert [reply.status for reply in replies] == [403, 200, 403, 403]
    assert not [name for reply in replies for name in reply.headers if name.lower().startswith("access-control")]
    assert replies[1].headers["Vary"] == "Origin"


def test_a_star_admits_any_host_but_no_page_whose_name_points_at_the_daemon(any_host):
    assert any_host.infer("m", request_of(1), {"Host": "other.example"}).data == [2]
    assert any_host.infer("m", request_of(1), {"Origin": f"http://127.0.0.1:{any_host.port}"}).data == [2]
    assert any_host.infer("m", request_of(1), {"Host": "other.example", "Origin": "http://other.example"}).status == 403


def test_a_browser_lets_only_the_allowed_page_through(guarded, any_host, site_port):
    with chromium_page() as page:
        page.goto(f"http://localhost:{site_port}/")
        assert page.evaluate(INFER, [guarded.port, "sesame"]) == [2, 3]
        assert page.evaluate(INFER, [guarded.port, "barley"]) == 401
        assert page.evaluate(INFER, [any_host.port, ""]) == "blocked"
        assert (page.evaluate(UNLOAD, any_host.port), any_host.amount("m")) == ("sent", 1)
        page.goto(f"http://127.0.0.1:{site_port}/")
        assert page.evaluate(INFER, [guarded.port, "sesame"]) == "blocked"
