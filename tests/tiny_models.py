"""Tiny random checkpoints, made and saved by Transformers, for tests."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<|start|>", "<|end|>"]  # They follow the 256 bytes.
EOS_TOKEN = 257
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

# The head has more rows than the tokenizer has tokens, as real ones do.
COMMON = dict(
    vocab_size=288,
    hidden_size=128,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    max_position_embeddings=512,
    bos_token_id=None,
    pad_token_id=None,
    eos_token_id=EOS_TOKEN,
)
WIDE_HEADS = dict(num_attention_heads=4, num_key_value_heads=2, head_dim=64)
FAMILIES = {
    "gpt_oss": dict(
        **WIDE_HEADS,
        num_local_experts=8,
        num_experts_per_tok=2,
        sliding_window=24,
        max_position_embeddings=131072,
    ),
    "granitemoe": dict(
        num_local_experts=8,
        num_experts_per_tok=3,
        tie_word_embeddings=True,
        embedding_multiplier=12.0,
        residual_multiplier=0.22,
        attention_multiplier=0.1,
        logits_scaling=0.75,
    ),
    "llama": {},
    "mixtral": dict(num_local_experts=4, num_experts_per_tok=2),
    "olmoe": dict(num_experts=8, num_experts_per_tok=2, num_key_value_heads=2),
    "qwen3": WIDE_HEADS,
    "qwen3_moe": dict(
        **WIDE_HEADS, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=64, norm_topk_prob=True
    ),
}


def make_model(family, seed=0, **settings):
    """An f32 model in which every parameter matters and is exact in bf16. `settings` override its config."""
    config = AutoConfig.for_model(family, **{**COMMON, **FAMILIES[family], **settings})
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    ).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "norm" in name:
            values = 1 + 0.2 * noise
        elif "bias" in name or "sinks" in name:
            values = 0.3 * noise
        else:
            values = noise / config.hidden_size**0.5
        parameter.data = values.bfloat16().float()
    return model


def save_tokenizer(folder):
    """A token for each byte, two special ones and a chat template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL_TOKENS[1], chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


def save_tiny_model(folder, family="granitemoe", seed=0, **settings):
    """Writes a folder that `turnout serve` takes, and returns the model in it."""
    model = make_model(family, seed, **settings)
    model.save_pretrained(Path(folder))
    save_tokenizer(folder)
    return model
