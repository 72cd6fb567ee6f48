"""Compares the tokenizer with the `tokenizers` package."""

import json
import random
import unicodedata

import pytest

from tests.model.text.text_probe import Refused
from tests.model.text.trained_tokenizers import BYTE_LEVEL, CONTROL, FAMILIES, random_text, save, trained


@pytest.fixture
def load(probe, tmp_path):
    def load_family(family):
        reference = save(family, tmp_path)
        expected = {"vocab_size": reference.get_vocab_size(), "eos_id": reference.token_to_id("</s>")}
        assert probe("load", folder=str(tmp_path)) == expected
        return reference

    return load_family


@pytest.mark.parametrize("family", FAMILIES)
def test_random_text_encodes_and_decodes_alike(probe, load, family):
    reference = load(family)
    control = {reference.token_to_id(token) for token in CONTROL}
    rng = random.Random(1)
    for case in range(600):
        text, add, skip = random_text(rng, case % 12), rng.random() < 0.5, rng.random() < 0.5
        reference.encode_special_tokens = marked = rng.random() < 0.3
        ids = reference.encode(text, add_special_tokens=add).ids
        assert probe("encode", text=text, add_special_tokens=add, marked=marked)["ids"] == ids, repr(text)
        decoded = probe("decode", ids=ids, skip_special_tokens=skip)
        # The package fails to skip a special token whose spelling its normaliser changes.
        kept = [token for token in ids if not (skip and token in control)]
        assert decoded["text"] == "".join(decoded["pieces"]) == reference.decode(kept, skip), repr(text)


@pytest.mark.parametrize("family", ["granite", "qwen3", "gpt-oss", "mixtral"])
def test_long_words(probe, load, family):
    reference = load(family)
    for unit in ["q", "Q", " ", ".", "\u0301\u0323"]:
        text = unit * (200_000 // len(unit.encode()))
        assert probe("encode", text=text)["ids"] == reference.encode(text).ids


def test_the_newest_numerals_count_as_digits(probe, load):
    text = "\U00011de0't \U00016ff4't"
    expected = load("smollm2").encode(text).ids
    assert probe("encode", text=text)["ids"] == expected


def test_every_character_that_normalisation_can_change(probe, load):
    reference = load("qwen3")
    blocks = [(0x80, 0x3400), (0xA000, 0xAC80), (0xF900, 0x12000), (0x16000, 0x17000), (0x1D100, 0x1EA00)]
    for first, end in [*blocks, (0x2F800, 0x2FA20)]:
        letters = [chr(code) for code in range(first, end)]
        parts = [unicodedata.normalize("NFD", c) for c in letters]
        text = " ".join(f"a{c}\u0334{c}{c} {d}" for c, d in zip(letters, parts, strict=True))
        ids = probe("encode", text=text)["ids"]
        assert probe("decode", ids=ids)["text"].split(" ") == reference.normalizer.normalize_str(text).split(
            " "
        )


@pytest.mark.parametrize("family", list(BYTE_LEVEL)[:2])
def test_random_ids_decode_alike(probe, load, family):
    reference = load(family)
    rng = random.Random(2)
    for _ in range(1000):
        ids = [rng.randrange(rng.choice([256, reference.get_vocab_size() + 9])) for _ in range(8)]
        assert probe("decode", ids=ids)["text"] == reference.decode(ids, skip_special_tokens=False)


def test_a_stream_sends_each_character_as_soon_as_it_is_whole(probe, load):
    reference = load("llama2")
    ids = [reference.token_to_id(f"<0x{byte:02X}>") for byte in " 🦉鬱".encode()]
    assert probe("decode", ids=ids[:-1])["pieces"] == ["", "", "", "", "🦉", "", "", "\ufffd"]
    assert probe("decode", ids=ids, continues_text=True)["pieces"] == [
        " ",
        "",
        "",
        "",
        "🦉",
        "",
        "",
        "鬱",
        "",
    ]


def test_older_files_give_the_same_ids(probe, load, tmp_path):
    text = random_text(random.Random(3), 200)
    expected = load("granite").encode(text).ids
    spec = json.loads(trained("granite"))
    spec["model"]["merges"] = [" ".join(merge) for merge in spec["model"]["merges"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec, indent=1), "utf-8-sig", newline="\r\n")
    probe("load", folder=str(tmp_path))
    assert probe("encode", text=text)["ids"] == expected


@pytest.mark.parametrize(
    ("stage", "change", "named"),
    [
        ("model", {"type": "Unigram"}, "Unigram"),
        ("model", {"dropout": 0.1}, "dropout"),
        ("model", {"merges": ["a b c"]}, "a b c"),
        ("model", {"merges": [["nowhere", "a"]]}, "nowhere"),
        ("model", {"vocab": {"a": 2**40}}, "token id"),
        ("model", {"vocab": 5}, "tokenizer.json"),
        ("normalizer", {"type": "Precompiled"}, "Precompiled"),
        ("pre_tokenizer", {"type": "Whitespace"}, "Whitespace"),
        ("pre_tokenizer", {"type": "Split", "pattern": {"Regex": "(a"}}, "parenthesis"),
        ("post_processor", {"type": "BertProcessing"}, "BertProcessing"),
        ("decoder", {"type": "WordPiece"}, "WordPiece"),
    ],
)
def test_what_cannot_be_honoured_is_named(probe, tmp_path, stage, change, named):
    spec = json.loads(trained("granite"))
    spec[stage] = (spec[stage] or {}) | change
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(Refused, match=named):
        probe("load", folder=str(tmp_path))


def test_a_missing_or_cut_file_is_named(probe, tmp_path):
    with pytest.raises(Refused, match="tokenizer.json: No such file"):
        probe("load", folder=str(tmp_path))
    (tmp_path / "tokenizer.json").write_text(trained("granite")[:5000])
    with pytest.raises(Refused, match="tokenizer.json: .*parse error"):
        probe("load", folder=str(tmp_path))
