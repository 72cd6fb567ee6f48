"""A real `turnout serve` on a tiny checkpoint, and clients for it."""

import importlib
import sys
from pathlib import Path

import grpc
import openai
import pytest
from grpc_tools import protoc
from transformers import AutoTokenizer

from tests.server_process import serve
from tests.tiny_models import save_tiny_model

# It prints every part of a conversation, so that comparing prompts with Transformers' shows any that is lost.
CHAT_TEMPLATE = """{% if tools %}{{ tools | tojson }}{% endif %}{{ greeting }}
{% for m in messages %}
{% if m.role == 'villain' %}{{ raise_exception('No villains') }}{% endif %}
<|start|>{{ m.role }} {{ m.name }} {{ m.tool_call_id }} {{ m.reasoning_content }}
{{ m.content }}{% for call in m.tool_calls %}{{ call.id }}{{ call.function | tojson }}{% endfor %}<|end|>
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant
{% endif %}"""


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="session")
def model(folder):
    saved = save_tiny_model(folder, "qwen3_moe")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return saved


@pytest.fixture(scope="session")
def tokenizer(folder, model):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="session")
def launch(folder, model):
    return lambda *flags, **options: serve(
        folder, "--served-model-name", "org/tiny", "--device", "cpu", "--threads", "1", *flags, **options
    )


@pytest.fixture(scope="session")
def server(launch):
    with launch("--cors-origin", "http://allowed.test") as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with openai.OpenAI(base_url=server.url + "/v1", api_key="unused", max_retries=0) as connected:
        yield connected


@pytest.fixture(scope="session")
def stubs_folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("stubs")
    protos = Path(__file__).parents[2] / "proto"
    flags = [f"-I{protos}", f"--python_out={out}", f"--grpc_python_out={out}"]
    assert protoc.main(["protoc", *flags, str(protos / "turnout/v1/inference.proto")]) == 0
    sys.path.append(str(out))
    return out


@pytest.fixture(scope="session")
def pb(stubs_folder):
    return importlib.import_module("turnout.v1.inference_pb2")


@pytest.fixture(scope="session")
def make_stub(stubs_folder):
    return importlib.import_module("turnout.v1.inference_pb2_grpc").InferenceStub


@pytest.fixture(scope="session")
def channel(server):
    with grpc.insecure_channel(server.grpc_target) as connected:
        yield connected


@pytest.fixture(scope="session")
def stub(make_stub, channel):
    return make_stub(channel)
