"""Compare OpenAI-compatible servers on five workloads, and print a Markdown table of medians.

The servers take turns, and each run starts a fresh one. In a command, {port} stands for the loopback port to
listen on, {streams} for the requests in flight and {tokens} for the KV cache that they need. Ratios are the
first server's figure over the second's.
"""

import argparse
import json
import re
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

START_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Workload:
    title: str
    streams: int
    prompt_tokens: int
    output_tokens: int
    requests: int
    warmup: int

    @property
    def counted(self) -> str:
        return "prompt" if self.output_tokens == 1 else "output"

    @property
    def kv_tokens(self) -> int:
        """With a margin, in the multiples of 256 that some servers want."""
        return self.streams * ((self.prompt_tokens + self.output_tokens) // 256 + 1) * 256


WORKLOADS = {
    "prefill": Workload("Prefill", 1, 512, 1, requests=3, warmup=1),
    "long": Workload("Long prefill", 1, 4096, 1, requests=1, warmup=0),
    "one": Workload("One stream", 1, 16, 128, requests=3, warmup=1),
    "many": Workload("Many streams", 32, 16, 64, requests=32, warmup=1),
    "mixed": Workload("Mixed", 16, 512, 128, requests=16, warmup=0),
}


@dataclass(frozen=True)
class Run:
    server: str
    workload: str
    tokens_per_second: float
    p99_gap_ms: float
    start_seconds: float  # From the command to its first token.
    peak_resident_mib: float


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_ready(url: str) -> bool:
    try:
        urllib.request.urlopen(f"{url}/health", timeout=10).close()
    except OSError:
        return False
    return True


@contextmanager
def started(command: str, workload: Workload) -> Iterator[tuple[str, int]]:
    """Yields the URL and the process id of a server that is ready."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    words = shlex.split(command.format(port=port, streams=workload.streams, tokens=workload.kv_tokens))
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(words, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + START_TIMEOUT_SECONDS
            while not is_ready(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{shlex.join(words)} did not become ready:\n{log.read()[-2000:]}")
                time.sleep(0.02)
            yield url, process.pid
        finally:
            process.kill()


def measure(server: str, command: str, name: str, turnout: Path, extra_body: str) -> Run:
    workload = WORKLOADS[name]
    start = time.monotonic()
    with started(command, workload) as (url, pid):
        bench = [str(turnout), "bench", "--json", f"--url={url}", f"--extra-body={extra_body}"]
        subprocess.check_output([*bench, "--prompt-tokens=16", "--output-tokens=1", "--warmup=0"])
        start_seconds = time.monotonic() - start
        flags = [
            f"--{key.replace('_', '-')}={value}" for key, value in asdict(workload).items() if key != "title"
        ]
        report = json.loads(subprocess.check_output([*bench, *flags]))
        [peak_kib] = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    if report["short_requests"]:
        sys.exit(f"{server} ended {report['short_requests']} requests early, so its speed cannot be compared")
    gaps = report["time_between_tokens_ms"]
    speed = report[f"{workload.counted}_tokens_per_second"]
    return Run(server, name, speed, gaps["p99"] if gaps else 0, start_seconds, int(peak_kib) / 1024)


def table(runs: list[Run]) -> str:
    servers = list(dict.fromkeys(run.server for run in runs))
    lines = [f"| Work (streams × tokens in / out) | Unit | {' | '.join(servers)} | Ratio |"]
    lines.append("|---|---|" + "--:|" * (len(servers) + 1))

    def add(title: str, unit: str, workload: str, field: str, digits: int = 0) -> None:
        values = [
            [getattr(r, field) for r in runs if (r.server, r.workload) == (s, workload)] for s in servers
        ]
        if all(values):
            medians = [statistics.median(each) for each in values]
            cells = " | ".join(f"{median:,.{digits}f}" for median in medians)
            ratio = f"{medians[0] / medians[1]:.2f}" if len(medians) > 1 else ""
            lines.append(f"| {title} | {unit} | {cells} | {ratio} |")

    for name, work in WORKLOADS.items():
        title = f"{work.title}, {work.streams} × {work.prompt_tokens:,} / {work.output_tokens}"
        add(title, f"{work.counted} tok/s", name, "tokens_per_second")
    add("Mixed: 99th percentile gap between tokens", "ms", "mixed", "p99_gap_ms")
    add("Mixed: peak resident memory", "MiB", "mixed", "peak_resident_mib")
    add("Start to first token", "s", "one", "start_seconds", digits=1)
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--server", nargs=2, action="append", default=[], metavar=("NAME", "COMMAND"))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--runs", type=int, default=3, help="for each server and workload")
    parser.add_argument("--extra-body", default="{}", help="a JSON object to merge into each request")
    parser.add_argument("--turnout", type=Path, default=Path("build/turnout"), help="the load generator")
    parser.add_argument(
        "--results", type=Path, help="a JSON Lines file to add to; its earlier runs count too"
    )
    args = parser.parse_args()

    earlier = args.results.read_text().splitlines() if args.results and args.results.exists() else []
    runs = [Run(**json.loads(line)) for line in earlier]
    for workload in args.workloads:
        for server, command in args.server * args.runs:
            runs.append(measure(server, command, workload, args.turnout, args.extra_body))
            line = json.dumps(asdict(runs[-1]))
            print(line, file=sys.stderr)
            if args.results:
                with args.results.open("a") as results:
                    print(line, file=results)
    print(table(runs))


if __name__ == "__main__":
    main()
