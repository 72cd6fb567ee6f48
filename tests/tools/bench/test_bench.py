"""Runs `turnout bench` against Turnout and against a mock of other OpenAI-compatible servers."""

import json
import subprocess
import threading

import pytest

from tests.mock_http import mock_http
from tests.server_process import program, serve

SIZES = ("--prompt-tokens", "5", "--output-tokens", "3")
TOKEN = {"choices": [{"text": "a", "finish_reason": None}]}
CLOSING = {"choices": [{"text": "", "finish_reason": "length"}]}
CONFIG = {
    "model_type": "llama",
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
}


def bench(url, *flags):
    command = [program(), "bench", "--url", url, *SIZES, *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def counts(result):
    report = json.loads(result.stdout)
    return [
        report[key]
        for key in ("requests", "failed_requests", "short_requests", "prompt_tokens", "output_tokens")
    ]


class Peer:
    def __init__(self):
        self.events = [TOKEN, TOKEN, TOKEN, CLOSING]
        self.bodies = []
        self.gate = threading.Barrier(1)  # Holds requests until this many are in flight.

    def answer(self, request):
        if request.headers["Authorization"] not in (None, "Bearer right"):
            return request.reply(401, b"wrong key")
        if request.path == "/v1/models":
            return request.reply(200, b'{"data": [{"id": "peer", "meta": {"n_vocab": 50}}]}')
        self.bodies.append(json.loads(request.rfile.read(int(request.headers["Content-Length"]))))
        self.gate.wait(60)
        request.reply(
            200, "".join(f": wait\r\n\r\ndata: {json.dumps(e)}\r\n\r\n" for e in self.events).encode()
        )


@pytest.fixture
def peer():
    peer = Peer()
    with mock_http(peer.answer) as peer.url:
        yield peer


@pytest.fixture(scope="module")
def turnout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    with serve(folder, "--synthetic-weights", "--threads", "1") as server:
        yield {"http": server.url, "grpc": "grpc://" + server.grpc_target}


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_against_turnout(turnout, protocol):
    result = bench(turnout[protocol], "--json", "--streams", "200", "--requests", "300")
    assert result.returncode == 0, result.stderr
    assert counts(result) == [300, 0, 0, 1500, 900]
    report = json.loads(result.stdout)
    assert report["format_version"] == 1
    assert report["output_tokens_per_second"] == pytest.approx(900 / report["seconds"])
    first, whole = report["time_to_first_token_ms"], report["request_ms"]
    assert 0 < first["median"] <= first["p99"] <= first["max"] <= whole["max"] <= report["seconds"] * 1000

    forced_stop = '{"logit_bias": {"7": 100}, "stop_token_ids": [7]}'
    assert counts(bench(turnout[protocol], "--json", "--extra-body", forced_stop)) == [1, 0, 1, 5, 1]
    assert "maximum context length" in bench(turnout[protocol], "--extra-body", '{"max_tokens": 99}').stderr


def test_streams_run_together_with_fresh_prompts(peer):
    peer.gate = threading.Barrier(8)
    flags = ("--streams", "8", "--requests", "16", "--warmup", "8", "--extra-body", '{"top_k": 2}', "--json")
    assert counts(bench(peer.url + "/v1/completions", *flags)) == [16, 0, 0, 80, 48]
    prompts = {tuple(body["prompt"]) for body in peer.bodies}
    assert len(prompts) == 24 and all(len(prompt) == 5 and max(prompt) < 50 for prompt in prompts)
    expected = {"model": "peer", "max_tokens": 3, "ignore_eos": True, "stream": True, "top_k": 2}
    assert peer.bodies[0].items() >= expected.items()


def test_a_seed_repeats_prompts(peer):
    for flags in (["--seed", "1"], ["--seed", "1"], []):
        assert (
            "to first token" in bench(peer.url + "/v1/", "--warmup", "0", "--api-key", "right", *flags).stdout
        )
    assert peer.bodies[0] == peer.bodies[1] != peer.bodies[2]


def test_the_servers_own_count_wins(peer):
    peer.events = [TOKEN, CLOSING, {"choices": [], "usage": {"completion_tokens": 3}}]
    assert counts(bench(peer.url, "--json")) == [1, 0, 0, 5, 3]


@pytest.mark.parametrize(
    ("events", "named"),
    [([TOKEN], "ended early"), ([TOKEN, {"error": {"message": "overheated"}}], "overheated")],
)
def test_failed_streams_add_no_throughput(peer, events, named):
    peer.events = events
    result = bench(peer.url, "--json", "--warmup", "0")
    assert result.returncode != 0 and named in result.stderr
    assert counts(result) == [1, 1, 0, 0, 0]


def test_mistakes_are_named(peer):
    assert "HTTP 401 wrong key" in bench(peer.url, "--api-key", "wrong").stderr
    assert "must start with" in bench(peer.url.removeprefix("http://")).stderr
    assert "at least 1" in bench(peer.url, "--streams", "0").stderr
    assert "JSON object" in bench(peer.url, "--extra-body", "[").stderr
