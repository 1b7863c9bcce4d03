"""Runs inside the virtual machine: one shell command for each line on a port, as a user who may use sudo."""

import json
import subprocess

with open("/dev/virtio-ports/agent", "r+b", buffering=0) as port:  # noqa: PTH123
    for line in port:
        command = ["runuser", "--login", "pi", "--command", f"set -eo pipefail; cd checkout; {json.loads(line)}"]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        reply = json.dumps([result.returncode, result.stdout.decode(errors="replace")]).encode() + b"\n"
        while reply:
            reply = reply[port.write(reply) :]
