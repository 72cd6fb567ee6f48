"""Small tokenizers with the pipelines of the supported families, trained on seeded text in many scripts."""

import functools
import json
import random

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

CONTROL = ["<s>", "</s>", "<|user|>", "<|assistant|>", "<|system|>", "<|tool|>", "<|end|>"]
WORDS = (
    "the The THE quick brown isn't WE'LL they'Re 'ſ x_1 camelCase HTTPServer 3.14159 1234567 ²½Ⅻ ٣٤٥ a/b // "
    "... größe naïve e\u0301 A\u030a\u0323 \u212b İı Привет κόσμος שָׁלוֹם مَرْحَبًا नमस्ते क़ สวัสดี "
    "你好，世界。 鬱 こんにちは か\u3099 한국어 \u1112\u1161\u11ab 🦉 👩\u200d👩\u200d👧 🇩🇪 "
    "▁ \ufffd \x00 \x7f <0x41> <unk> <|us <|end|>x <think> |||EMAIL||| [mask] word"
).split(" ") + CONTROL
SPACES = [
    "",
    "",
    " ",
    " ",
    " ",
    "  ",
    "     ",
    "\n",
    "\n\n",
    "\r\n",
    "\t",
    " \n ",
    *"\xa0\x85\x1c\u180e\u3000",
]
# The first and last code points of some busy blocks.
BLOCKS = [(0x20, 0x7E), (0xA0, 0x36F), (0x370, 0xDFF), (0x1100, 0x11FF), (0x1DC0, 0x21FF), (0x1F300, 0x1F6FF)]

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PLAIN_WORDS = rf"{CONTRACTIONS}|{LEAD}\p{{L}}+"
CASED_WORDS = f"{LEAD}{UPPER}*{LOWER}+{CONTRACTIONS}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTIONS}?"


def random_text(rng, pieces):
    def word():
        if rng.random() < 0.8:
            return rng.choice(WORDS)
        return "".join(chr(rng.randint(*rng.choice(BLOCKS))) for _ in range(rng.randint(1, 4)))

    return "".join(rng.choice(SPACES) + word() for _ in range(pieces)) + rng.choice(SPACES)


def split_bytes(words, digits, trailing=r"\r\n", behavior="isolated", invert=False):
    pattern = rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[{trailing}]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    bytes_only = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre.Sequence([pre.Split(Regex(pattern), behavior, invert), bytes_only])


GPT2 = pre.ByteLevel(add_prefix_space=False)
SPACE_MARKS = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
BYTE_LEVEL = {
    "granite": {"pre_tokenizer": GPT2},
    "granite4": {"pre_tokenizer": split_bytes(PLAIN_WORDS, "{1,3}", behavior="removed", invert=True)},
    "smollm2": {"pre_tokenizer": pre.Sequence([pre.Digits(individual_digits=True), GPT2]), "gaps": True},
    "olmoe": {"pre_tokenizer": GPT2, "normalizer": normalizers.NFC(), "gaps": True},
    "qwen3": {"pre_tokenizer": split_bytes(PLAIN_WORDS, ""), "normalizer": normalizers.NFC()},
    "llama3": {"pre_tokenizer": split_bytes(PLAIN_WORDS, "{1,3}"), "ignore_merges": True, "around": "<s> $A"},
    "gpt-oss": {"pre_tokenizer": split_bytes(CASED_WORDS, "{1,3}", r"\r\n/"), "ignore_merges": True},
    "prefixed": {"pre_tokenizer": pre.Sequence([pre.Digits(), pre.ByteLevel()]), "around": "<s> $A </s>"},
}
BYTE_FALLBACK = {
    "llama2": {"normalizer": SPACE_MARKS, "around": "<s> $A"},
    "llama2-normalized": {"normalizer": SPACE_MARKS, "control": {"normalized": True}},
    "mixtral": {"pre_tokenizer": pre.Metaspace(prepend_scheme="first", split=False), "around": "<s> $A"},
    "phi3": {"normalizer": SPACE_MARKS, "control": {"rstrip": True}},
    "unknowns": {"pre_tokenizer": pre.Metaspace(), "gaps": True},
}
FAMILIES = BYTE_LEVEL | BYTE_FALLBACK


def train_model(family):
    """Returns the vocabulary and the merges. With "gaps", some bytes have no token."""
    complete = not FAMILIES[family].get("gaps")
    learner = Tokenizer(models.BPE())
    if family in BYTE_LEVEL:
        learner.pre_tokenizer = BYTE_LEVEL[family]["pre_tokenizer"]
        settings = {"initial_alphabet": pre.ByteLevel.alphabet() if complete else []}
    else:
        learner.pre_tokenizer = pre.Metaspace()
        fallback = [f"<0x{byte:02X}>" for byte in range(256)] if complete else []
        settings = {"special_tokens": ["<unk>", *fallback], "limit_alphabet": 150}
    rng = random.Random(0)
    corpus = [random_text(rng, 20).replace("<", "") for _ in range(300)] + ["qqqqqqqq ........        "] * 50
    learner.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=1200, show_progress=False, **settings))
    model = json.loads(learner.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


@functools.cache
def trained(family):
    recipe = FAMILIES[family]
    vocab, merges = train_model(family)
    if family in BYTE_LEVEL:
        # Without its last merges, some of the vocabulary can only be reached by ignoring merges.
        tokenizer = Tokenizer(
            models.BPE(vocab, merges[:-300], ignore_merges=recipe.get("ignore_merges", False))
        )
        tokenizer.decoder = decoders.ByteLevel()
    else:
        tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        tokenizer.decoder = decoders.Sequence(steps)
    for stage in ("normalizer", "pre_tokenizer"):
        setattr(tokenizer, stage, recipe.get(stage))
    flags = {"normalized": False, **recipe.get("control", {})}
    tokenizer.add_special_tokens([AddedToken(token, special=True, **flags) for token in CONTROL])
    tokenizer.add_tokens(
        [
            AddedToken("<think>", normalized=False),
            AddedToken("[mask]", lstrip=True, normalized=False),
            AddedToken("word", single_word=True, normalized=False),
            *["|||EMAIL|||", " " * 3, " " * 4],
        ]
    )
    if "around" in recipe:
        ends = [(token, tokenizer.token_to_id(token)) for token in CONTROL[:2]]
        template = processors.TemplateProcessing(recipe["around"], special_tokens=ends)
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer.to_str()


def save(family, folder, **config):
    """Writes a family's tokenizer files, and returns the reference tokenizer."""
    (folder / "tokenizer.json").write_text(trained(family))
    names = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(names | config))
    return Tokenizer.from_str(trained(family))
