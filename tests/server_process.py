"""Runs `turnout serve` on free ports, for tests and benchmarks."""

import json
import os
import re
import subprocess
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FREE_PORTS = ("--port", "0", "--grpc-port", "0")


def program() -> Path:
    """The one in $TURNOUT_BIN, or else what `./run build` made."""
    return Path(os.environ.get("TURNOUT_BIN", Path(__file__).parents[1] / "build")) / "turnout"


@dataclass
class Server:
    process: "subprocess.Popen[str]"
    summary: str  # What it printed once ready, through the curl line.
    url: str
    grpc_target: str

    def call(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """POSTs `body`, or GETs if there is none, and returns the JSON reply."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=600) as reply:
            return json.load(reply)


@contextmanager
def serve(model: str | Path, *flags: str, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Yields a server that is ready. `env` adds to the environment."""
    command = [str(program()), "serve", str(model), *FREE_PORTS, *flags]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env={**os.environ, **(env or {})}
    ) as process:
        try:
            summary = ""
            for line in process.stdout or ():
                summary += line
                if line.startswith("curl "):
                    break
            else:
                raise RuntimeError(f"turnout serve exited with code {process.wait()}")
            addresses = dict(re.findall(r"^(HTTP|gRPC) +(\S+)$", summary, re.MULTILINE))
            yield Server(process, summary, addresses["HTTP"], addresses["gRPC"])
        finally:
            process.kill()
