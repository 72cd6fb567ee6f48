"""HTTP itself, through raw sockets, and bodies that no SDK would send."""

import http.client
import json
import random
import socket

import httpx
import pytest

BODY = b'{"prompt": "hi"}'
HEAD = b"POST /tokenize HTTP/1.1\r\nHost: test\r\n"
LENGTH = b"Content-Length: %d\r\n\r\n" % len(BODY)


@pytest.fixture
def connection(server):
    url = httpx.URL(server.url)
    with socket.create_connection((url.host, url.port), timeout=60) as opened:
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield opened


@pytest.fixture
def web(server):
    with httpx.Client(base_url=server.url, timeout=60) as opened:
        yield opened


def read_reply(connection, method="POST"):
    reply = http.client.HTTPResponse(connection, method=method)
    reply.begin()
    return reply.status, reply.read()


def expect_tokens(connection):
    status, body = read_reply(connection)
    assert (status, json.loads(body)["count"]) == (200, 2)


def test_reads_a_chunked_body_despite_an_upgrade_offer(connection):
    upgrade = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (BODY[:5], BODY[5:], b""))
    request = HEAD + upgrade + b"transfer-ENCODING: chunked\r\n\r\n" + chunks
    connection.sendall(request)
    expect_tokens(connection)
    for byte in request:
        connection.sendall(bytes([byte]))
    expect_tokens(connection)


def test_answers_expect_before_the_body_comes(connection):
    connection.sendall(HEAD + b"Expect: 100-continue\r\n" + LENGTH)
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(BODY)
    expect_tokens(connection)


def test_a_connection_outlives_errors_and_streams(connection):
    for line, body, status in [
        (b"POST /v1/completions", b"{", 400),
        (b"POST /v1/completions?api-version=1", b'{"prompt": "hi", "stream": true}', 200),
        (b"POST /nowhere\xff", BODY, 404),
        (b"GET /v1/completions", b"", 405),
        (b"HEAD /health", b"", 200),
        (b"\r\nPOST /tokenize", b"\xef\xbb\xbf" + BODY + b"\r\n", 200),
    ]:
        connection.sendall(b"%s HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (line, len(body), body))
        assert read_reply(connection, line.split()[0].decode())[0] == status


def test_pipelined_requests_are_answered_in_order(connection):
    connection.sendall((HEAD + LENGTH + BODY) * 2000 + b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n")
    replies = connection.makefile("rb").read()
    assert replies.count(b'"count":2') == 2000
    assert replies.endswith(b'{"status":"ok"}')


def test_an_http_1_0_stream_ends_by_closing(connection):
    body = b'{"prompt": "hi", "stream": true}'
    connection.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    head, events = connection.makefile("rb").read().split(b"\r\n\r\n")
    assert b"chunked" not in head
    assert events.startswith(b"data: {") and events.endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03\r\n\r\n", 400),
        (HEAD + b"Content-Length: -1\r\n\r\n", 400),
        (HEAD + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n", 400),
        (HEAD + b"Cookie: " + b"a" * 100_000 + b"\r\n\r\n", 431),
        (HEAD + b"Content-Length: 99999999999\r\n\r\n", 413),
    ],
    ids=["tls", "negative length", "bad chunk", "long header", "long body"],
)
def test_what_cannot_be_read_gets_a_json_error(connection, request_bytes, status):
    connection.sendall(request_bytes)
    got, body = read_reply(connection)
    assert (got, json.loads(body)["error"]["type"]) == (status, "invalid_request_error")


def test_large_bodies_work_up_to_the_limit(web):
    assert web.post("/tokenize", json={"prompt": "hi", "padding": "a" * (31 << 20)}).json()["count"] == 2
    assert web.post("/tokenize", json={"prompt": "hi", "padding": "a" * (33 << 20)}).status_code == 413
    many_keys = {"prompt": "hi", **{f"key{i}": i for i in range(200_000)}}
    assert web.post("/tokenize", json=many_keys).json()["count"] == 2
    for letter in "q .":
        reply = web.post(
            "/v1/chat/completions", json={"messages": [{"role": "tool", "content": letter * 200_000}]}
        )
        assert reply.json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": NaN}',
        b'{"a":' + b"[" * 1_000_000,
    ],
    ids=["empty", "list", "bad UTF-8", "lone surrogate", "NaN", "deep"],
)
def test_a_bad_body_is_a_400(web, body):
    reply = web.post("/v1/completions", content=body)
    assert reply.status_code == 400
    assert "The body" in reply.json()["error"]["message"]


def test_no_value_in_any_field_is_a_server_error(web):
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    valid = {
        "prompt": ["a", [1]],
        "tokens": [1],
        "messages": [{"role": "assistant", "content": [{"type": "text", "text": "a"}], "tool_calls": [call]}],
        "tools": [{"type": "function"}],
        "tool_choice": "none",
        "chat_template_kwargs": {"greeting": "a"},
        "stream_options": {"include_usage": True},
        "response_format": {"type": "text"},
        "logit_bias": {"1": 1},
        "stop": ["a"],
        "stop_token_ids": [1],
        "max_tokens": 2,
        **dict.fromkeys(
            "model n seed temperature top_k top_p min_p min_tokens logprobs top_logprobs".split()
        ),
        **dict.fromkeys("echo stream cache_salt repetition_penalty continue_final_message documents".split()),
    }
    odd = [
        None,
        True,
        0,
        -1,
        3,
        0.5,
        2**31,
        2**64,
        -1e300,
        "",
        "a",
        "[" * 100_000,
        [],
        [[]],
        [None],
        {},
        {"": {}},
    ]
    rng = random.Random(1)

    def spoil(value):
        if not value or not isinstance(value, dict | list) or rng.random() < 0.2:
            return rng.choice(odd)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy = value.copy()
        copy[key] = spoil(value[key])
        return copy

    paths = ["/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize"]
    statuses = [web.post(rng.choice(paths), json=spoil(valid)).status_code for _ in range(1500)]
    assert {200, 400} <= set(statuses) <= {200, 400, 404}


def test_the_request_id_is_echoed_or_made_up(web):
    assert web.get("/nowhere", headers={"X-Request-Id": "job-1"}).headers["x-request-id"] == "job-1"
    assert web.get("/health").headers["x-request-id"] != web.get("/health").headers["x-request-id"]


def test_only_a_listed_origin_gets_cors_headers(web):
    allowed = {"Origin": "http://allowed.test"}
    asked = {"Access-Control-Request-Headers": "authorization, x-stainless-os"}
    preflight = web.options("/v1/completions", headers=allowed | asked)
    assert preflight.headers["access-control-allow-headers"] == "authorization, x-stainless-os"
    error = web.post("/v1/completions", headers=allowed, json={})
    stream = web.post("/v1/completions", headers=allowed, json={"prompt": "a", "stream": True})
    for reply in (preflight, error, stream):
        assert reply.headers["access-control-allow-origin"] == "http://allowed.test"
    assert (
        "access-control-allow-origin"
        not in web.get("/health", headers={"Origin": "http://other.test"}).headers
    )
