"""Drives the program that is built from probe.cc."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tests.server_process import program

NOW = 1_720_000_000  # What templates get as the time.


class Refused(Exception):
    """The library returned an error."""


@dataclass
class Probe:
    process: "subprocess.Popen[bytes]"

    def __call__(self, op: str, **fields: Any) -> Any:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(json.dumps({"op": op, **fields}).encode() + b"\n")
        self.process.stdin.flush()
        reply = json.loads(self.process.stdout.readline())
        if "error" in reply:
            raise Refused(reply["error"])
        return reply

    def chat(self, messages: Any, tools: Any = None, kwargs: Any = None, **options: bool) -> Any:
        parts = {"messages": messages, "tools": tools, "kwargs": kwargs}
        return self("chat", now=NOW, **{name: json.dumps(part) for name, part in parts.items()}, **options)


@contextmanager
def start_probe() -> Iterator[Probe]:
    command = [program().with_name("text_probe")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Probe(process)
