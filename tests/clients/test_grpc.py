"""The gRPC service through grpcio, and the examples of docs/grpc.md."""

import os
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from tests.server_process import program


def chat_prompt(pb, content="Hello", **settings):
    return pb.Prompt(chat=pb.Chat(messages=[pb.Message(role="user", content=content)], **settings))


def code_of(call, request, **options):
    with pytest.raises(grpc.RpcError) as caught:
        list(call(request, **options))
    return caught.value.code()


def test_messages_text_and_ids_give_what_http_gives(stub, pb, server):
    ids = stub.Tokenize(pb.TokenizeRequest(prompt=chat_prompt(pb))).token_ids
    text = stub.Detokenize(pb.DetokenizeRequest(token_ids=ids)).text
    body = dict(prompt=text, max_tokens=20, seed=3, logprobs=0, ignore_eos=True)
    (expected,) = server.call("/v1/completions", body)["choices"]

    request = pb.GenerateRequest(
        prompts=[chat_prompt(pb), pb.Prompt(text=text), pb.Prompt(token_ids=pb.TokenIds(ids=ids))],
        sampling=pb.Sampling(seed=3),
        max_tokens=20,
        logprobs=0,
        ignore_eos=True,
    )
    whole = stub.Generate(request)
    *pieces, last = stub.GenerateStream(request)
    assert (len(whole.choices), len(pieces), len(last.choices), last.usage.completion_tokens) == (
        3,
        60,
        0,
        60,
    )
    for choice in whole.choices:
        assert (choice.text, choice.finish_reason) == (expected["text"], pb.FINISH_REASON_LENGTH)
        assert [entry.token.logprob for entry in choice.logprobs] == expected["logprobs"]["token_logprobs"]
        assert "".join(p.choices[0].text for p in pieces if p.choices[0].index == choice.index) == choice.text


def test_describes_the_model_and_the_cluster(stub, pb, tokenizer):
    model = stub.GetModel(pb.GetModelRequest())
    assert (model.name, model.max_model_len, model.vocab_size) == ("org/tiny", 512, len(tokenizer))
    assert model.eos_token_ids == [tokenizer.eos_token_id]
    assert [worker.role for worker in stub.GetCluster(pb.GetClusterRequest()).workers] == ["attention"]


def test_errors_have_their_codes(stub, pb):
    assert code_of(stub.GetModel, pb.GetModelRequest(model="other")) == grpc.StatusCode.NOT_FOUND
    prompts = [pb.Prompt(), pb.Prompt(text="q" * (6 << 20))]
    for bad_json in ("{", "3", "[" * 1_000_000):
        prompts += [chat_prompt(pb, tools_json=bad_json), chat_prompt(pb, template_kwargs_json=bad_json)]
    for prompt in prompts:
        for call in (stub.Generate, stub.GenerateStream):
            assert code_of(call, pb.GenerateRequest(prompts=[prompt])) == grpc.StatusCode.INVALID_ARGUMENT


def test_the_key_goes_in_authorization(launch, make_stub, pb):
    with (
        launch(env={"TURNOUT_API_KEY": "sesame"}) as server,
        grpc.insecure_channel(server.grpc_target) as channel,
    ):
        stub = make_stub(channel)
        request = pb.GenerateRequest(prompts=[chat_prompt(pb)], max_tokens=1)
        assert (
            stub.Generate(request, metadata=[("authorization", "Bearer sesame")]).usage.completion_tokens == 1
        )
        for metadata in ([], [("authorization", "Bearer barley")]):
            assert code_of(stub.GenerateStream, request, metadata=metadata) == grpc.StatusCode.UNAUTHENTICATED


# These two are spelt out in bytes, so that they do not rest on our own copy of the standard services.
def test_health(channel):
    check = channel.unary_unary("/grpc.health.v1.Health/Check")
    serving = b"\x08\x01"
    assert check(b"") == check(b"\x0a\x14turnout.v1.Inference") == serving
    assert code_of(check, b"\x0a\x05other") == grpc.StatusCode.NOT_FOUND


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection(channel, version):
    ask = channel.stream_stream(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo")
    list_services, describe = b"\x3a\x00", b"\x22\x14turnout.v1.Inference"
    services, descriptor = ask(iter([list_services, describe]))
    assert b"turnout.v1.Inference" in services and b"grpc.health.v1.Health" in services
    assert b"GenerateStream" in descriptor


@pytest.mark.parametrize(
    "command",
    [
        [sys.executable, Path(__file__).parents[2] / "docs/examples/generate.py"],
        [program().with_name("generate_example")],
    ],
    ids=["Python", "C++"],
)
def test_the_examples_print_the_answer_twice(server, stubs_folder, command):
    body = dict(messages=[{"role": "user", "content": "Why?"}], temperature=0.7, seed=1, max_tokens=64)
    reply = server.call("/v1/chat/completions", body)
    answer = reply["choices"][0]["message"]["content"]
    environment = {**os.environ, "PYTHONPATH": str(stubs_folder)}
    output = subprocess.check_output([*command, server.grpc_target, "Why?"], env=environment)
    assert output.decode() == f"{answer}\n{answer}\n{reply['usage']['completion_tokens']} tokens\n"
