"""The unmodified openai client against a real server."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

MODEL = "org/tiny"
HELLO = [{"role": "user", "content": "Hello 🦉"}]
ENDLESS = {"ignore_eos": True, "return_token_ids": True}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "find",
            "description": "größe < 5 & 'ok'",
            "parameters": {"properties": {"zone": {"maximum": 0.1}, "area": {"default": 2.0}}},
        },
    }
]


def chat(client, **settings):
    defaults = dict(model=MODEL, messages=HELLO, max_tokens=12, seed=5, extra_body=ENDLESS)
    return client.chat.completions.create(**{**defaults, **settings})


def complete(client, **settings):
    defaults = dict(model=MODEL, prompt="Once", seed=5, extra_body=ENDLESS)
    return client.completions.create(**{**defaults, **settings})


def test_a_chat_reply_fits_the_clients_schema(client, tokenizer):
    raw = chat(client.with_raw_response, logprobs=True, top_logprobs=3, temperature=0)
    reply = ChatCompletion.model_validate_json(raw.text, strict=True)
    (choice,) = reply.choices
    assert (reply.model, choice.message.role, choice.finish_reason) == (MODEL, "assistant", "length")
    assert choice.message.content == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(prompt), len(prompt) + 12)
    assert len(choice.logprobs.content) == 12
    for entry in choice.logprobs.content:
        assert len(entry.top_logprobs) == 3
        assert (entry.bytes, entry.logprob) == (entry.top_logprobs[0].bytes, entry.top_logprobs[0].logprob)


def test_a_chat_stream_adds_up_to_the_whole_reply(client):
    settings = dict(model=MODEL, messages=HELLO, n=3, seed=11, logprobs=True, top_logprobs=2, max_tokens=40)
    whole = client.chat.completions.create(**settings)
    with client.chat.completions.stream(**settings, stream_options={"include_usage": True}) as stream:
        joined = stream.until_done().current_completion_snapshot

    def outcome(reply):
        return [
            (c.index, c.message.role, c.message.content, c.finish_reason, c.logprobs.content)
            for c in reply.choices
        ]

    assert outcome(joined) == outcome(whole)
    assert joined.usage.total_tokens == whole.usage.total_tokens
    assert len({choice.message.content for choice in whole.choices}) == 3


def test_events_have_the_exact_form(server):
    body = dict(messages=HELLO, max_tokens=3, ignore_eos=True, stream=True)
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    reply = httpx.post(server.url + "/v1/chat/completions", json=body)
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert (reply.headers["cache-control"], reply.headers["x-accel-buffering"]) == ("no-cache", "no")
    *events, done, end = (event for event in reply.text.split("\n\n") if not event.startswith(":"))
    assert (done, end) == ("data: [DONE]", "")
    assert all(event.startswith("data: {") and "\n" not in event for event in events)
    *chunks, usage = (ChatCompletionChunk.model_validate_json(event[6:], strict=True) for event in events)
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant", None, None, None]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None, None, None, "length"]
    assert all(chunk.to_dict()["usage"] is None and chunk.id == usage.id for chunk in chunks)
    assert (usage.choices, usage.usage.completion_tokens) == ([], 3)


def test_completions_take_every_form_of_prompt(client, tokenizer):
    texts = ["Once", "Twice 鬱"]
    ids = tokenizer(texts)["input_ids"]
    alone = [choice.text for text in texts for choice in complete(client, prompt=text, n=2).choices]
    for prompt in (texts, ids):
        reply = Completion.model_validate_json(complete(client.with_raw_response, prompt=prompt, n=2).text)
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(alone))
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, ids)), 4 * 16)
    assert (
        "".join(chunk.choices[0].text for chunk in complete(client, prompt=ids[0], stream=True)) == alone[0]
    )


def test_scoring_matches_transformers_with_the_cache_cold_and_warm(launch, model):
    ids = torch.randint(256, (70,), generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        expected = model(ids[None]).logits[0, :-1, :258].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    with launch() as server:
        body = dict(prompt=ids.tolist(), echo=True, logprobs=1, max_tokens=1, temperature=0, seed=1234)
        cold, warm = (server.call("/v1/completions", body)["choices"][0]["logprobs"] for _ in range(2))
        unfinished = server.call("/v1/completions", {**body, "max_tokens": 0})["choices"][0]["logprobs"]
    assert cold == warm
    assert {len(values) for values in cold.values()} == {71}
    assert unfinished == {name: values[:70] for name, values in cold.items()}
    assert (cold["token_logprobs"][0], cold["top_logprobs"][0]) == (None, None)
    # Single positions can differ by more, where bf16 rounding tips the router to another expert.
    assert (torch.tensor(cold["token_logprobs"][1:70]) - expected).abs().median() < 0.02
    for token, logprob, top in zip(
        *(cold[k][1:] for k in ("tokens", "token_logprobs", "top_logprobs")), strict=True
    ):
        assert top[token] == logprob
    assert cold["token_logprobs"][-1] == max(cold["top_logprobs"][-1].values())


def test_bias_stops_and_limits_shape_the_text(client, tokenizer):
    only_a = {str(tokenizer.convert_tokens_to_ids("a")): 100}
    only_eos = {str(tokenizer.eos_token_id): 100}
    assert chat(client, logit_bias=only_a, max_completion_tokens=3).choices[0].message.content == "aaa"
    assert complete(client, logit_bias=only_a, echo=True, max_tokens=2).choices[0].text == "Onceaa"
    for settings, tokens in [
        (dict(logit_bias=only_a, stop="aaa"), 3),
        (dict(logit_bias=only_a, stop=list("uvwxyza")), 1),
        (dict(logit_bias=only_a, extra_body={"stop_token_ids": [int(*only_a)]}), 1),
        (dict(logit_bias=only_eos, extra_body={}), 1),
    ]:
        reply = complete(client, **settings)
        assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("", "stop")
        assert reply.usage.completion_tokens == tokens
    assert (
        complete(
            client, logit_bias=only_eos, extra_body={"min_tokens": 20}, max_tokens=30
        ).usage.completion_tokens
        == 21
    )


def test_every_way_of_asking_for_the_likeliest_token_agrees(client):
    greedy = complete(client, temperature=0).choices[0].token_ids
    assert complete(client).choices[0].token_ids != greedy
    for settings in ({"temperature": 1e-40}, {"top_p": 0}, {"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1}):
        assert complete(client, extra_body={**ENDLESS, **settings}).choices[0].token_ids == greedy


def test_unseeded_replies_vary(client):
    assert len({complete(client, seed=None).choices[0].text for _ in range(5)}) == 5


def test_nulls_and_harmless_fields_change_nothing(client):
    extra = dict.fromkeys(["stop", "logprobs", "n", "tools", "stream", "response_format", "temperature"])
    extra |= dict(
        user="u", metadata={"a": "b"}, store=False, service_tier="auto", top_k=-1, unheard_of={"a": [1]}
    )
    extra |= dict(tool_choice="auto", best_of=1, suffix="", max_tokens=12.0, modalities=["text"])
    assert chat(client, extra_body=ENDLESS | extra).choices == chat(client).choices


def test_a_conversation_reaches_the_template_as_in_transformers(server, tokenizer):
    call = {
        "id": "c1",
        "type": "function",
        "function": {"name": "find", "arguments": {"zone": 4, "area": "é"}},
    }
    plain = [
        {"role": "system", "content": "a\r\n\0🦉", "name": "boss"},
        {"role": "assistant", "content": "", "tool_calls": [call], "reasoning_content": "hm"},
        {"role": "tool", "content": "one\ntwo", "tool_call_id": "c1"},
    ]
    call_as_sent = {
        **call,
        "function": {"name": "find", "arguments": json.dumps(call["function"]["arguments"])},
    }
    as_sent = [
        {**plain[0], "role": "developer"},
        {
            "role": "assistant",
            "content": None,
            "refusal": None,
            "tool_calls": [call_as_sent],
            "reasoning": "hm",
        },
        {**plain[2], "content": [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]},
    ]
    expected = tokenizer.apply_chat_template(plain, TOOLS, add_generation_prompt=True, greeting="hi")[
        "input_ids"
    ]
    for messages in (plain, as_sent):
        body = dict(messages=messages, tools=TOOLS, chat_template_kwargs={"greeting": "hi"})
        assert server.call("/tokenize", body)["tokens"] == expected
        reply = server.call("/v1/chat/completions", {**body, "tool_choice": "none", "max_tokens": 1})
        assert reply["usage"]["prompt_tokens"] == len(expected)


def test_a_reply_can_be_sent_back_and_its_prefix_is_cached(client):
    history = [{"role": "user", "content": "Tell me more. " * 10}]
    history += [chat(client, messages=history).choices[0].message.model_dump(), *HELLO]
    assert chat(client, messages=history).usage.prompt_tokens_details.cached_tokens >= 128


def test_describes_the_model_and_its_tokenizer(client, server, tokenizer):
    (listed,) = client.models.list().data
    assert (listed.id, listed.max_model_len) == (MODEL, 512)
    assert client.models.retrieve(MODEL) == listed
    info = server.call("/tokenizer_info")
    assert (info["eos_token"], info["bos_token"]) == (tokenizer.eos_token, None)
    assert info["chat_template"] == tokenizer.chat_template
    text = "ok 🦉 鬱<|end|>"
    tokens = server.call("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]
    assert tokens == tokenizer(text)["input_ids"]
    assert server.call("/detokenize", {"tokens": tokens}) == {"prompt": text}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("call", "body", "param"),
    [
        (chat, {"temperature": "hot"}, "temperature"),
        (chat, {"temperature": 1e300}, "temperature"),
        (chat, {"n": 1.5}, "n"),
        (chat, {"max_completion_tokens": -1}, "max_completion_tokens"),
        (chat, {"top_logprobs": 2}, "top_logprobs"),
        (chat, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (chat, {"logit_bias": {"a": 1}}, "logit_bias"),
        (chat, {"logit_bias": {"258": 1}}, "logit_bias"),
        (chat, {"messages": []}, "messages"),
        (chat, {"messages": ["hi"]}, "messages[0]"),
        (chat, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (
            chat,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0].type",
        ),
        (chat, {"tools": TOOLS}, "tools"),
        (chat, {"tool_choice": "required"}, "tool_choice"),
        (chat, {"response_format": {"type": "json_object"}}, "response_format"),
        (chat, {"modalities": ["audio"]}, "modalities"),
        (complete, {"prompt": ""}, "prompt"),
        (complete, {"prompt": [1, "a"]}, "prompt"),
        (complete, {"prompt": [-1]}, "prompt"),
        (complete, {"suffix": "end"}, "suffix"),
        (complete, {"best_of": 2}, "best_of"),
        (complete, {"stop": [""] * 100_001}, "stop"),
    ],
)
def test_a_bad_field_is_a_400_that_names_it(client, call, body, param, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        call(client, extra_body=body, stream=stream)
    assert set(caught.value.body) == {"message", "type", "param", "code"}
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")


def test_other_errors_are_the_ones_that_clients_recognise(client):
    with pytest.raises(openai.NotFoundError, match="model_not_found"):
        chat(client, model="other")
    with pytest.raises(openai.NotFoundError, match="model_not_found"):
        client.models.retrieve("other")
    with pytest.raises(openai.BadRequestError, match="No villains"):
        chat(client, messages=[{"role": "villain", "content": "ha"}])
    with pytest.raises(openai.BadRequestError, match="maximum context length is 512") as caught:
        complete(client, prompt=[1] * 512)
    assert caught.value.code == "context_length_exceeded"
    assert complete(client, prompt=[1] * 511).usage.completion_tokens == 1


def test_answers_are_the_same_in_a_crowd_and_with_expert_workers(client, launch):
    def answer(through, seed):
        stream = chat(through, messages=HELLO * (1 + seed % 5), seed=seed, logprobs=True, stream=True)
        return [chunk.choices for chunk in stream]

    alone = [answer(client, seed) for seed in range(16)]
    with launch("--expert-workers", "2") as split, ThreadPoolExecutor(16) as pool:
        workers = split.call("/v1/cluster")["workers"]
        assert sorted(worker["role"] for worker in workers) == ["attention", "expert", "expert"]
        assert {worker["state"] for worker in workers} == {"ready"}
        assert len({worker["pid"] for worker in workers}) == 3
        for through in (client, client.with_options(base_url=split.url + "/v1")):
            assert list(pool.map(answer, [through] * 16, range(16))) == alone


def test_keys_are_checked_share_no_cache_and_stay_out_of_the_log(client, launch, capfd):
    prompt = "my secret plan " * 10
    with launch("--api-key", "key-one", "--api-key", "key-two") as server:

        def cached(key, **extra):
            keyed = client.with_options(base_url=server.url + "/v1", api_key=key)
            return complete(keyed, prompt=prompt, extra_body=extra).usage.prompt_tokens_details.cached_tokens

        assert [cached("key-one"), cached("key-one"), cached("key-two")] == [0, 128, 0]
        assert cached("key-one", cache_salt="x") == 0
        with pytest.raises(openai.AuthenticationError, match="invalid_api_key"):
            cached("key-three")
        with pytest.raises(openai.BadRequestError):
            cached("key-one", max_tokens=1000)
        for path in ("/v1/models", "/v1/cluster", "/tokenizer_info"):
            assert httpx.get(server.url + path).status_code == 401
        assert httpx.get(server.url + "/health").status_code == 200
        server.process.terminate()
        log = server.summary + server.process.stdout.read() + capfd.readouterr().err
    assert "Sampling defaults" in log
    assert "secret" not in log and "key-one" not in log


def test_sigterm_lets_a_stream_finish(client, launch):
    with launch() as server:
        stream = complete(client.with_options(base_url=server.url + "/v1"), max_tokens=500, n=4, stream=True)
        server.process.send_signal(signal.SIGTERM)
        assert sum(len(chunk.choices[0].token_ids) for chunk in stream) == 2000
        assert server.process.wait(60) == 0
