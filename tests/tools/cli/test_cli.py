"""The turnout program as its users meet it: start-up, errors, chat and stopping."""

import json
import os
import re
import signal
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest

from tests.server_process import FREE_PORTS, program, serve
from tests.tiny_models import save_tiny_model

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
SMALL = ("--threads", "1", "--kv-tokens", "4096")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("it's a model")
    save_tiny_model(path, max_position_embeddings=4096)
    return path


def run(*arguments, stdin=b"", env=None):
    result = subprocess.run(
        [program(), *arguments],
        input=stdin,
        capture_output=True,
        timeout=60,
        env={**os.environ, **(env or {})},
    )
    return result.returncode, result.stdout.decode(), result.stderr.decode()


@pytest.mark.parametrize("workers", [0, 2])
def test_the_printed_curl_line_works(folder, workers):
    key = {"TURNOUT_API_KEY": "sesame"}
    with serve(folder, *SMALL, "--expert-workers", str(workers), env=key) as server:
        assert "4096 tokens" in server.summary
        assert ("expert-1" if workers else "one process") in server.summary
        assert "sesame" not in server.summary
        curl = server.summary.splitlines()[-1]
        replies = [
            json.loads(
                subprocess.run(curl, shell=True, env={**os.environ, **env}, capture_output=True).stdout
            )
            for env in (key, {})
        ]
    assert replies[0]["choices"][0]["message"]["role"] == "assistant"
    assert "error" in replies[1]


@pytest.mark.parametrize("workers, number", [(0, signal.SIGTERM), (2, signal.SIGTERM), (2, signal.SIGINT)])
def test_a_signal_lets_running_requests_finish(folder, workers, number):
    body = {"prompt": "a", "max_tokens": 1500, "ignore_eos": True, "stream": True}
    with serve(folder, *SMALL, "--expert-workers", str(workers)) as server:
        pids = [worker["pid"] for worker in server.call("/v1/cluster")["workers"]]
        request = urllib.request.Request(
            server.url + "/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request) as stream:
            stream.readline()
            # A terminal sends Ctrl-C to the workers too.
            for pid in {server.process.pid, *(pids if number == signal.SIGINT else [])}:
                os.kill(pid, number)
            rest = stream.read().decode()
        assert '"finish_reason":"length"' in rest
        assert rest.endswith("data: [DONE]\n\n")
        assert server.process.wait(timeout=30) == 0
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids)


def test_chat_keeps_the_conversation(folder):
    with serve(folder, *SMALL) as server:

        def answer(*turns):
            roles = ["system", "user", "assistant", "user"]
            messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
            body = {"messages": messages, "temperature": 0, "max_tokens": 8}
            return server.call("/v1/chat/completions", body)["choices"][0]["message"]["content"]

        first = answer("Be brief.", "größe")
        expected = [first, answer("Be brief.", "größe", first, "two"), answer("Be brief.", "two")]
        chat = (
            "chat",
            "--target",
            server.grpc_target,
            "--system",
            "Be brief.",
            "--temperature",
            "0",
            "--max-tokens",
            "8",
        )
        typed = "\ufeffgröße\r\n\r\ntwo\r\n/clear\r\ntwo".encode()
        assert run(*chat, stdin=typed) == (0, "".join(text + "\n" for text in expected), "")
        code, _, error = run(*chat, stdin=b"x" * 5000)
        assert code == 1 and "4096" in error
        assert "not valid UTF-8" in run(*chat, stdin=b"\xff")[2]


def test_bench_runs_against_synthetic_weights(folder, tmp_path):
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    with serve(tmp_path, *SMALL, "--synthetic-weights", "--weights", "int4", "--kv", "int8") as server:
        assert "synthetic int4" in server.summary
        code, report, _ = run(
            "bench", "--url", server.url, "--prompt-tokens", "8", "--output-tokens", "4", "--json"
        )
    assert code == 0
    assert json.loads(report)


def test_workers_started_by_hand_join(folder):
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
    workers = [subprocess.Popen([program(), "worker", "--join", address]) for _ in range(2)]
    try:
        with serve(
            folder, *SMALL, "--expert-workers", "1", "--remote-workers", "--cluster-listen", address
        ) as server:
            assert {w["pid"] for w in server.call("/v1/cluster")["workers"]} == {w.pid for w in workers}
            assert (
                server.call("/v1/completions", {"prompt": "a", "max_tokens": 1})["usage"]["total_tokens"] == 2
            )
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_taken_port_fails_before_the_model_is_read(flag, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        code, _, error = run("serve", tmp_path, *FREE_PORTS, flag, port)
    assert code == 1
    assert port in error and "config.json" not in error


def test_chat_with_no_server_names_the_address():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        target = f"127.0.0.1:{unheard.getsockname()[1]}"
        code, _, error = run("chat", "--target", target)
    assert code == 1
    assert f"no gRPC server is ready at {target}" in error


def test_weights_that_cannot_fit_are_refused_before_they_are_needed(tmp_path):
    config = json.loads((SHAPES / "qwen3-30b" / "config.json").read_text())

    def refusal(**changes):
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        code, _, error = run("serve", tmp_path, *FREE_PORTS, "--device", "cpu")
        assert code == 1
        return error

    error = refusal(num_experts=2048, num_hidden_layers=512, moe_intermediate_size=8192)
    assert "do not fit even with --weights int4" in error
    free_gib = float(re.search(r"([\d.]+) GiB of memory is free", error)[1])
    # A layer is 1.16 GiB in bf16, so this is 2.5 times too much in bf16, 1.3 in int8 and 0.7 in int4.
    layers = 16
    width = round(768 * 2.5 * free_gib / (1.16 * layers))
    assert "would fit with --weights int4" in refusal(
        num_hidden_layers=layers, moe_intermediate_size=width, vocab_size=1000
    )


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--weights", "int3"], '"int3" is not auto, bf16, int8 or int4'),
        (["--kv", "fp8"], '"fp8" is not auto, bf16 or int8'),
        (["--device", "tpu"], '"tpu"'),
        (["--port", "70000"], "--port"),
        (["--threads", "-1"], "--threads"),
        (["--capacity-factor", "nan"], "capacity"),
        (["--max-model-len", "5000"], "outside the model's limit of 4096"),
        (["--api-key", ""], "API key"),
        (["--remote-workers"], "--expert-workers"),
        (["--no-such-flag"], "--no-such-flag"),
    ],
)
def test_bad_flags_are_named(folder, flags, message):
    code, _, error = run("serve", folder, *FREE_PORTS, *flags)
    assert code in (1, 2)
    assert message in error


def test_an_unusable_key_in_the_environment_does_not_leave_the_server_open(folder):
    code, _, error = run("serve", folder, *FREE_PORTS, env={"TURNOUT_API_KEY": "two words"})
    assert code == 1
    assert "API key" in error


@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_broken_checkpoint_is_named(folder, tmp_path, workers):
    for file in folder.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes()[:100_000])
    code, _, error = run("serve", tmp_path, *FREE_PORTS, "--expert-workers", workers)
    assert code == 1
    assert "model.safetensors" in error and "truncated" in error
