"""aiohttp costs memory and time, so only a daemon loads it."""

import os
import subprocess
import sys

COMMANDS = """
import importlib, pkgutil, sys
import inferd.cli
for module in pkgutil.iter_modules(inferd.cli.__path__, "inferd.cli."):
    importlib.import_module(module.name)
print("inferd.cli.run_once" in sys.modules, "aiohttp" in sys.modules)
"""
SERVER = """
import os, inferd.protocols.installed, aiohttp.connector
print(aiohttp.connector._SSL_CONTEXT_VERIFIED.cert_store_stats()["x509"], os.environ["SSL_CERT_FILE"])
"""


def test_no_command_imports_aiohttp():
    assert subprocess.check_output([sys.executable, "-c", COMMANDS], text=True).split() == ["True", "False"]


def test_the_server_loads_no_root_certificates_and_leaves_the_environment_as_it_was(tmp_path):
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=root -keyout key -out cert"
    subprocess.run(["openssl", "req", *options.split()], cwd=tmp_path, check=True, capture_output=True)
    environment = os.environ | {"SSL_CERT_FILE": str(tmp_path / "cert")}
    output = subprocess.check_output([sys.executable, "-c", SERVER], text=True, env=environment)
    assert output.split() == ["0", str(tmp_path / "cert")]
