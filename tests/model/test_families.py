"""Every family and checkpoint layout gives Transformers' logits, and a broken checkpoint names its fault.

TURNOUT_TEST_DEVICE replaces the CPU back end, for example with "cuda".
"""

import copy
import json
import os
import random
import struct
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.tiny_models import COMMON, FAMILIES, make_model

DEVICE = os.environ.get("TURNOUT_TEST_DEVICE", "cpu")
TOKENS = random.Random(0).choices(range(COMMON["vocab_size"]), k=150)
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

torch.set_num_threads(1)


def probe(folder, device="reference", weights="auto", kv="auto", *picks_file):
    return subprocess.run(
        [Path(os.environ["TURNOUT_BIN"]) / "model_probe", folder, device, weights, kv, *picks_file],
        input=" ".join(map(str, TOKENS)).encode(),
        capture_output=True,
        timeout=120,
    )


def our_logits(folder, *arguments):
    result = probe(folder, *arguments)
    assert result.returncode == 0, result.stderr.decode()
    return torch.frombuffer(bytearray(result.stdout), dtype=torch.float32).view(len(TOKENS), -1)


@torch.no_grad()
def their_logits(model):
    return model(torch.tensor([TOKENS])).logits[0].float()


def assert_matches(folder, model):
    torch.testing.assert_close(our_logits(folder), their_logits(model), atol=1e-4, rtol=0)


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def edit_tensors(path, changes):
    """None removes a tensor."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)


# Each of these writes a model to a folder in some layout.


def save(model, folder):
    model.save_pretrained(folder)


def save_fused(model, folder):
    model.save_pretrained(folder, save_original_format=False)


def save_as_version_4(model, folder):
    """bf16 shards, and the RoPE and layer settings where Transformers 4 put them."""
    copy.deepcopy(model).bfloat16().save_pretrained(folder, max_shard_size="100KB")
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    rope["type"] = rope.pop("rope_type")
    config["rope_scaling"] = None if rope["type"] == "default" else rope
    config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)
    if config["model_type"] == "qwen3_moe" and "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")
    (folder / "config.json").write_text("\ufeff" + json.dumps(config, indent=2), newline="\r\n")


def save_f16(model, folder):
    model.load_state_dict({name: tensor.half() for name, tensor in model.state_dict().items()})
    copy.deepcopy(model).half().save_pretrained(folder)


def save_mxfp4(model, folder):
    """Gives the model random MXFP4 experts, as Transformers unpacks them."""
    generator = torch.Generator().manual_seed(1)
    changes = {}
    for name, parameter in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = parameter.shape
            groups = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(120, 123, groups, dtype=torch.uint8, generator=generator)
            parameter.data = convert_moe_packed_tensors(blocks, scales).float()
            changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    model.save_pretrained(folder)
    edit_tensors(folder / WEIGHTS, changes)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})


def save_past_swiglu_limit(model, folder):
    for layer in model.model.layers:
        layer.mlp.experts.gate_up_proj.data *= 4
        layer.mlp.experts.down_proj.data /= 16
    model.save_pretrained(folder)


def rope(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 750000.0, **parameters}}


SHORT = {"original_max_position_embeddings": 128}
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)
QWEN_WINDOW = dict(use_sliding_window=True, sliding_window=40)
CASES = {
    **{family: (family, {}, save) for family in FAMILIES},
    **{f"{family}-version-4": (family, {}, save_as_version_4) for family in FAMILIES},
    **{
        f"{family}-fused": (family, {}, save_fused)
        for family in ("granitemoe", "mixtral", "olmoe", "qwen3_moe")
    },
    "gpt_oss-mxfp4": ("gpt_oss", {}, save_mxfp4),
    "gpt_oss-clamped": ("gpt_oss", {}, save_past_swiglu_limit),
    "llama-biases-f16": ("llama", dict(attention_bias=True, mlp_bias=True), save_f16),
    "llama-theta": ("llama", rope("default"), save),
    "llama-theta-version-4": ("llama", rope("default"), save_as_version_4),
    "llama-linear": ("llama", rope("linear", factor=4.0), save_as_version_4),
    "llama-llama3": ("llama", LLAMA3, save),
    "llama-llama3-version-4": ("llama", LLAMA3, save_as_version_4),
    "mixtral-window": ("mixtral", dict(sliding_window=33), save),
    "olmoe-clipped-renormalised": ("olmoe", dict(clip_qkv=1.5, norm_topk_prob=True), save),
    "qwen3-yarn-tied": ("qwen3", dict(tie_word_embeddings=True, **rope("yarn", factor=4.0, **SHORT)), save),
    "qwen3-yarn-mscale": ("qwen3", rope("yarn", factor=4.0, mscale=2.0, mscale_all_dim=1.0, **SHORT), save),
    "qwen3-window": ("qwen3", dict(max_window_layers=1, **QWEN_WINDOW), save),
    "qwen3-window-version-4": ("qwen3", dict(max_window_layers=1, **QWEN_WINDOW), save_as_version_4),
    "qwen3_moe-window-raw-weights": ("qwen3_moe", dict(norm_topk_prob=False, **QWEN_WINDOW), save),
    "qwen3_moe-dense-layers": (
        "qwen3_moe",
        dict(num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[1]),
        save,
    ),
}


class FollowPicks(torch.overrides.TorchFunctionMode):
    """Makes each router's top-k choose the experts that the probe wrote down."""

    def __init__(self, path):
        super().__init__()
        by_layer = {}
        for line in path.read_text().splitlines():
            layer, *picks = map(int, line.split())
            by_layer.setdefault(layer, []).extend(picks)
        self.layers = [torch.tensor(picks).view(len(TOKENS), -1) for picks in by_layer.values()]
        self.worst_shortfall = 0.0  # Of a pick below the k-th best score, as a share of the scores' range.

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        scores, picks = args[0], self.layers.pop(0)
        picked = scores.gather(1, picks)
        shortfall = (result.values[:, -1] - picked.amin(1)) / (scores.amax(1) - scores.amin(1))
        self.worst_shortfall = max(self.worst_shortfall, shortfall.max().item())
        return picked, picks


def position_errors(logits, exact):
    return (logits - exact).abs().amax(dim=1)


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(case, tmp_path):
    family, settings, write = CASES[case]
    model = make_model(family, **copy.deepcopy(settings))
    write(model, tmp_path)
    assert_matches(tmp_path, model)

    # The yardstick is Transformers' own error with bf16 parameters. Rounding may flip a close choice of
    # experts, which then moves every later position, so Transformers follows our choices.
    picks = tmp_path / "picks.txt"
    ours = our_logits(tmp_path, DEVICE, "auto", "auto", picks)
    with FollowPicks(picks) as routing:
        exact = their_logits(model)
    assert not routing.layers
    assert routing.worst_shortfall < 0.02
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    with FollowPicks(picks):
        rounding = position_errors(their_logits(model), exact)
    errors = position_errors(ours, exact)
    assert errors.median() <= rounding.median()
    assert errors.max() <= 2 * rounding.median()


@pytest.mark.parametrize("device", ["reference", DEVICE])
def test_each_coarser_format_costs_more_but_stays_close(device, tmp_path):
    model = make_model("granitemoe")
    model.save_pretrained(tmp_path)
    exact = their_logits(model)
    errors = [
        (our_logits(tmp_path, device, weights, kv) - exact).norm(dim=1).median() / exact.norm(dim=1).median()
        for weights, kv in [("bf16", "bf16"), ("bf16", "int8"), ("int8", "int8"), ("int4", "int8")]
    ]
    assert errors[0] < errors[1] < errors[2] < errors[3]
    assert errors[2] < 0.02
    assert errors[3] < 0.15


@pytest.mark.parametrize("head", ["same", "different", "only"])
def test_tied_model_that_stores_a_head(head, tmp_path):
    model = make_model("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    embedding = model.model.embed_tokens.weight.data
    changes = {"lm_head.weight": embedding.flip(0) if head == "different" else embedding.clone()}
    if head == "only":
        changes["model.embed_tokens.weight"] = None
    edit_tensors(tmp_path / WEIGHTS, changes)
    assert_matches(tmp_path, type(model).from_pretrained(tmp_path))


def test_only_what_the_index_assigns_is_loaded(tmp_path):
    model = make_model("mixtral")
    model.save_pretrained(tmp_path, max_shard_size="500KB")
    weight_map = json.loads((tmp_path / INDEX).read_text())["weight_map"]
    stale = {"model.norm.weight": torch.zeros(COMMON["hidden_size"])}
    for shard in set(weight_map.values()) - {weight_map["model.norm.weight"]}:
        edit_tensors(tmp_path / shard, stale)
    save_file(stale, tmp_path / "consolidated.safetensors")
    assert_matches(tmp_path, model)

    edit_json(tmp_path / INDEX, weight_map={**weight_map, "lm_head.weight": "consolidated.safetensors"})
    assert_refused(tmp_path, "puts lm_head.weight in consolidated.safetensors, which does not have it")
    edit_json(tmp_path / INDEX, weight_map={**weight_map, "lm_head.weight": "../other.safetensors"})
    assert_refused(tmp_path, "not a file in the model's folder")
    edit_json(tmp_path / INDEX, weight_map=weight_map)
    missing = weight_map["lm_head.weight"]
    (tmp_path / missing).unlink()
    assert_refused(tmp_path, missing)


def assert_refused(folder, message):
    result = probe(folder)
    assert result.returncode == 1
    assert message in result.stderr.decode()


@pytest.fixture
def folder(tmp_path):
    make_model("olmoe").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "changes, message",
    [
        (dict(model_type="mamba"), '"mamba" is not supported; these are: gpt_oss'),
        (dict(model_type=None), "model_type is missing"),
        (dict(hidden_size="128"), 'hidden_size is "128" but must be an integer'),
        (dict(hidden_size=256), "has the shape [288, 128], but config.json calls for [288, 256]"),
        (dict(num_hidden_layers=1), "has tensor model.layers.1."),
        (dict(num_hidden_layers=3), "lacks tensor model.layers.2."),
        (dict(num_attention_heads=0), "num_attention_heads is 0"),
        (dict(num_key_value_heads=3), "multiple of num_key_value_heads"),
        (dict(num_experts_per_tok=9), "num_experts_per_tok is 9 but must be an integer from 1 to 8"),
        (dict(hidden_act="gelu"), 'hidden_act is "gelu"'),
        (dict(attn_logit_softcapping=50), '"attn_logit_softcapping" is not one that Turnout knows'),
        (dict(layer_types=["full_attention", "linear_attention"]), "linear_attention"),
        (dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        (dict(quantization_config={"quant_method": "awq"}), '"awq"'),
        (dict(max_position_embeddings=100), "outside the model's limit of 100"),
        (rope("dynamic", factor=2), '"dynamic" is not supported'),
        (rope("linear"), "factor is missing"),
        (rope("default", mrope_section=[1, 2]), "mrope_section"),
    ],
)
def test_bad_settings_are_named(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    "name, tensor, message",
    [
        ("lm_head.weight", None, "lacks tensor lm_head.weight"),
        (
            "model.layers.1.mlp.experts.7.up_proj.weight",
            None,
            "lacks tensor model.layers.1.mlp.experts.7.up_proj",
        ),
        (
            "model.layers.0.self_attn.q_proj.bias",
            torch.zeros(128),
            "has tensor model.layers.0.self_attn.q_proj.bias",
        ),
        ("model.norm.weight", torch.zeros(128, dtype=torch.int32), "model.norm.weight is I32"),
        (
            "model.norm.weight",
            torch.full((128,), torch.nan),
            "model.norm.weight holds a value that is not finite",
        ),
    ],
)
def test_bad_tensors_are_named(folder, name, tensor, message):
    edit_tensors(folder / WEIGHTS, {name: tensor})
    assert_refused(folder, message)


def safetensors_file(**entries):
    header = json.dumps(entries).encode()
    return struct.pack("<Q", len(header)) + header + bytes(16)


def entry(shape, begin, end):
    return {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    "name, damage, message",
    [
        (WEIGHTS, lambda data: None, "has neither model.safetensors nor"),
        (WEIGHTS, lambda data: b"", "is empty"),
        (WEIGHTS, lambda data: data[:100], "truncated"),
        (WEIGHTS, lambda data: data[:-1], "truncated"),
        (WEIGHTS, lambda data: data[:8] + b"[" + data[9:], "not a JSON object"),
        (WEIGHTS, lambda data: b"version 1\noid sha256:0\n", "Git LFS pointer"),
        (WEIGHTS, lambda data: safetensors_file(x=entry([2**32, 2**32], 0, 0)), "tensor x has 0 bytes"),
        (WEIGHTS, lambda data: safetensors_file(x=entry([-1], 0, 4)), "tensor x lacks a valid"),
        (WEIGHTS, lambda data: safetensors_file(x=entry([2], 0, 8), y=entry([2], 4, 12)), "y overlaps"),
        ("config.json", lambda data: None, "config.json: No such file"),
        ("config.json", lambda data: data[:-5], "config.json is not valid JSON"),
    ],
)
def test_damaged_files_are_named(folder, name, damage, message):
    data = damage((folder / name).read_bytes())
    (folder / name).unlink()
    if data is not None:
        (folder / name).write_bytes(data)
    assert_refused(folder, message)


def test_damage_to_the_header_never_crashes(folder):
    data = (folder / WEIGHTS).read_bytes()
    header_end = 8 + struct.unpack_from("<Q", data)[0]
    rng = random.Random(0)
    for _ in range(60):
        damaged = bytearray(data)
        damaged[rng.randrange(header_end)] = rng.choice(b'0123456789-.,"[]{}e\xff')
        (folder / WEIGHTS).write_bytes(damaged)
        assert probe(folder).returncode in (0, 1)
