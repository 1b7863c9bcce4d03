"""Who gets in."""

import asyncio
import http.client
import json
import signal
import socket
import ssl
import subprocess
import time
from unittest import mock

import pytest

from inferd.config import load_config
from inferd.errors import ConfigError
from inferd.protocols.http.access import Gate
from inferd.protocols.http.server import HttpProtocol
from support.daemon import INFERD, put, request_of, serving
from support.models import adder

BEARER = {"Authorization": "Bearer sesame"}


def gate(*settings):
    return Gate(load_config(None, [f"server.{setting}" for setting in settings]).server)


@pytest.mark.parametrize("address", ["0.0.0.0:8000", "[::]:8000", "192.0.2.1:8000"])
def test_an_address_that_others_reach_needs_a_decision(tmp_path, address):
    with pytest.raises(ConfigError, match=r"set server\.token_file, or server\.allow_anonymous"):
        gate(f"listen={address!r}")
    put(tmp_path / "token", b"sesame")
    assert gate(f"listen={address!r}", f"token_file={tmp_path}/token").wants_token
    assert not gate(f"listen={address!r}", "allow_anonymous=true").wants_token


@pytest.mark.parametrize("content", [b"", b" \n", b"two\nlines", "sesame".encode("utf-16"), None])
def test_a_token_that_cannot_be_used_stops_the_start(tmp_path, content):
    if content is not None:
        put(tmp_path / "token", content)
    with pytest.raises(ConfigError, match=r"server\.token_file"):
        gate(f"token_file={tmp_path}/token")


def test_a_web_page_from_elsewhere_cannot_drive_it(models, tmp_path):
    with serving(models, tmp_path, 'server.allowed_hosts=["Pi.local"]') as daemon:

        def asked(**headers):
            return daemon.request("POST", "/v2/repository/index", headers=headers)

        own = f"127.0.0.1:{daemon.port}"
        for host in (own, "localhost:80", "[::1]:80", "pi.local:8000", "PI.LOCAL."):
            assert asked(Host=host).status == asked(Host=host, Origin=f"http://{host}").status == 200
        for host in ("other.example", "localhost.example", "127.0.0.1.example"):
            status, text = asked(Host=host, Origin=f"http://{host}").error
            assert (status, "server.allowed_hosts" in text, "token" in text) == (403, True, True)
        for origin in ("http://other.example", "null", "http://127.0.0.1:1", f"http://{own}.example"):
            assert asked(Origin=origin).status == 403
        assert asked(Origin="http://pi.local:8123").status == 200


def test_a_token_guards_all_that_tells_of_models_and_can_be_changed(models, tmp_path):
    put(models / "m.onnx", adder(1))
    put(tmp_path / "token", b"\xef\xbb\xbfsesame\r\n")
    with serving(models, tmp_path, "server.token_file=token", "log.level=verbose") as daemon:
        open_routes = {
            path
            for path, methods in daemon.get("/openapi.json").json["paths"].items()
            for method in methods
            if daemon.request(method.upper(), path.format(name="m", version=1)).status != 401
        }
        assert open_routes == {"/", "/openapi.json", "/v2/health/live", "/v2/health/ready"}
        for wrong in ("Bearer sesam", "Bearer sesame1", "Basic sesame", "sesame", "Bearer é"):
            refusal = daemon.infer("m", request_of(1), {"Authorization": wrong})
            assert (refusal.status, refusal.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert daemon.infer("m", request_of(1), BEARER | {"Host": "pi.local"}).data == [2]
        assert daemon.request("POST", "/v1/vision/custom/list", b"api_key=sesame").json["success"]

        put(tmp_path / "token")
        daemon.process.send_signal(signal.SIGHUP)
        daemon.logged("the config is not reloaded")
        assert [daemon.infer("m", request_of(1), headers).status for headers in (BEARER, {})] == [200, 401]
        put(tmp_path / "token", b"barley")
        daemon.process.send_signal(signal.SIGHUP)
        daemon.logged("the config is reloaded")
        assert daemon.infer("m", request_of(1), BEARER).status == 401
        assert daemon.infer("m", request_of(1), {"Authorization": "bearer barley"}).data == [2]
        assert "sesam" not in daemon.log
        assert "barley" not in daemon.log


def certified(folder):
    """Makes a certificate, and gives the context of a client that trusts it."""
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=inferd -keyout key -out cert"
    command = ["openssl", "req", *options.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return ssl.create_default_context(cafile=folder / "cert")


def test_tls_with_a_certificate_that_is_renewed(models, tmp_path):
    def echoed(context, values):
        connection = http.client.HTTPSConnection("127.0.0.1", daemon.port, context=context, timeout=60)
        try:
            connection.request("POST", "/v2/models/m/infer", json.dumps(request_of(*values)), BEARER)
            return json.load(connection.getresponse())["outputs"][0]["data"]
        finally:
            connection.close()

    put(models / "m.onnx", adder(0))
    put(tmp_path / "token", b"sesame")
    first = certified(tmp_path)
    settings = ["server.tls_certificate=cert", "server.tls_key=key", "server.token_file=token"]
    with serving(models, tmp_path, *settings, wait=False) as daemon:
        daemon.logged("is ready")
        assert echoed(first, range(300_000)) == [*range(300_000)]
        with pytest.raises((OSError, http.client.HTTPException)):
            daemon.get("/v2/health/live")
        second = certified(tmp_path)
        daemon.process.send_signal(signal.SIGHUP)
        daemon.logged("the config is reloaded")
        assert echoed(second, [1]) == [1]
        command = [INFERD, "status", f"127.0.0.1:{daemon.port}", "--json", *(f"--set={each}" for each in settings)]
        assert json.loads(subprocess.check_output(command, cwd=tmp_path))["models"][0]["requests"] == 2


def test_a_certificate_takes_over_only_when_its_reload_is_applied(tmp_path):
    """Another protocol may still refuse a config that HTTP has accepted."""

    async def trusts(context, address):
        try:
            _, writer = await asyncio.open_connection(address.host, address.port, ssl=context)
        except ssl.SSLCertVerificationError:
            return False
        writer.transport.abort()
        return True

    async def renew():
        first = certified(tmp_path)
        listen = "server.listen=127.0.0.1:0"
        files = [f"server.tls_certificate={tmp_path}/cert", f"server.tls_key={tmp_path}/key"]
        config = load_config(None, [listen, *files])
        protocol = HttpProtocol(mock.Mock(config=config, is_draining=False), [])
        (address,) = await protocol.listen()
        try:
            second = certified(tmp_path)
            apply = protocol.prepare_reload(config)
            assert [await trusts(each, address) for each in (first, second)] == [True, False]
            apply()
            assert [await trusts(each, address) for each in (first, second)] == [False, True]
            with pytest.raises(ConfigError, match="turning TLS on or off needs a restart"):
                protocol.prepare_reload(load_config(None, [listen]))
        finally:
            await protocol.close()

    asyncio.run(renew())


def test_a_client_that_stalls_under_tls_is_timed_out(models, tmp_path):
    context = certified(tmp_path)
    settings = ["server.tls_certificate=cert", "server.tls_key=key", "server.client_timeout=2"]
    with (
        serving(models, tmp_path, *settings, wait=False) as daemon,
        socket.create_connection(("127.0.0.1", daemon.port), timeout=20) as plain,
    ):
        time.sleep(0.7)  # The daemon looks at its connections once, and finds none, before the handshake.
        with context.wrap_socket(plain, server_hostname="127.0.0.1") as client, client.makefile("rb") as replies:
            client.sendall(b"GET /v")
            assert replies.read().startswith(b"HTTP/1.1 408")


def test_a_name_stays_text_in_the_log_and_the_metrics(models, tmp_path):
    name = 'a"}\\ 1\nERROR forged\x1b[2J'
    put(models / f"{name}.onnx", adder(1))
    put(models / f"{name} too.onnx", b"no model")
    with serving(models, tmp_path) as daemon:
        assert daemon.amount(name) == 1
        assert daemon.metric("requests_total", model=name) == 1
        shown = subprocess.check_output([INFERD, "status", f"127.0.0.1:{daemon.port}"], text=True)
        for text in (daemon.log, shown):
            assert r"\nERROR forged\x1b" in text
            assert "\nERROR forged" not in text
            assert "\x1b" not in text
