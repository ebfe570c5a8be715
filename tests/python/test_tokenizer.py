"""Token ids against the `tokenizers` library, from tokenizer.json and from GGUF metadata."""

import functools
import json
import random
import unicodedata

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from text_support import ask, ask_model, gguf_vocabulary, write_folder, write_gguf

SAMPLES = [
    "",
    " ",
    "Hello, world! It's what they'd've said; I'LL go, WE'RE here, o'ſ.",
    "def f(x: int) -> str:\n\tif x >= 10_000:\r\n        return f'{x!r:>8}'  # note\n\n\n    pass\n",
    "template <typename T>\nauto g(T&& t) { return *t++ ?: 0x1Fu << 3; }\n\n// ========\n",
    "1 12 123 1234 12345 3.14159 1e-9 ٣٤٥٦ ①②③④ ½ Ⅷ x²³ 2026-12-25",
    "潮だまりは海の小さな世界です。潮池里有１２３４只螃蟹，안녕하세요 세계",
    "👩\u200d👩\u200d👧\u200d👦 🇳🇴🏳️\u200d🌈 👍🏽 ❤️ 1️⃣ 🦀🦀🦀",
    "  two  \t\ttabs \n \n  x\r\n\r\n\x0b\x0c\x1c\x1f\x85\xa0\u1680 \u2003\u2028\u2029\u202f\u3000y   ",
    "a \u180e\u180e b \u200b\ufeff c\x00\x04\x7f\xad",
    "cafe\u0301 caf\xe9 A\u030a \u212b \u1e9b\u0323 q\u0307\u0323 \u0344 \u0958 \uf900 ﬁ",
    "\u1112\u1161\u11ab \uac00\u11a8 \uac00\u11a7",
    "नमस्ते दुनिया สวัสดีชาวโลก مَرْحَبًا שָׁלוֹם Привет, мир",
    "▁marked▁▁spaces ▁ Ġ Ċ <0x41>",
    "<|im_start|>user\n hi <think> x</think><|im_end|><|im_end|> <s>a</s> <|im_start <|endoftext|>",
    " <s> lead",
]

# Assigned by Unicode 3.2, with the same category since. The libraries on the two sides know different later versions.
OLD_CHARACTERS = [
    character
    for character in map(chr, range(0x21000))
    if unicodedata.ucd_3_2_0.category(character) == unicodedata.category(character) not in ("Cn", "Cs")
]

CONTROLS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
TAGS = ["<think>", "</think>"]
CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
SPACES = r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPLITS = {
    "llama-bpe": CONTRACTIONS + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+" + SPACES,
    "qwen2": CONTRACTIONS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+" + SPACES,
    "qwen35": CONTRACTIONS + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+" + SPACES,
}
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED = [rf"[^\r\n\p{{L}}\p{{N}}]?{word}" for word in (f"{UPPER}*{LOWER}+", f"{UPPER}+{LOWER}*")]
AFTER_DIGITS = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPLITS |= {
    "laguna": SPLITS["qwen2"],
    "tekken": "|".join([*CASED, r"\p{N}"]) + AFTER_DIGITS,
    "gpt-4o": "(?i:'s|'t|'re|'ve|'m|'ll|'d)?|".join([*CASED, r"\p{N}{1,3}"]) + AFTER_DIGITS,
}
WHOLE_WORDS = ("llama-bpe", "tekken")


def random_texts(seed, count):
    """Scraps of the samples, and characters from all over Unicode."""
    rng = random.Random(seed)

    def scrap():
        if rng.random() < 0.2:
            return "".join(rng.choices(OLD_CHARACTERS[: rng.choice([1500, 9000, None])], k=3))
        sample = rng.choice(SAMPLES)
        start = rng.randint(0, len(sample))
        return sample[start : start + rng.randint(1, 14)]

    return ["".join(scrap() for _ in range(rng.randint(1, 12))) for _ in range(count)]


TEXTS = SAMPLES + random_texts(seed=1, count=600)


@functools.cache
def trained(byte_level):
    """Trained without splitting, so that merges cross every kind of boundary and a wrong split shows in the ids."""
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        alphabet = {"limit_alphabet": 150}
    trainer = trainers.BpeTrainer(vocab_size=2500, max_token_length=8, show_progress=False, **alphabet)
    tokenizer.train_from_iterator(random_texts(seed=2, count=2000), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    reserved = {*CONTROLS, *TAGS, "<0x41>"}
    tokens = [token for token in sorted(model["vocab"], key=model["vocab"].get) if token not in reserved]
    return tokens, [tuple(pair) for pair in model["merges"] if {*pair, "".join(pair)}.isdisjoint(reserved)]


def numbered(tokens):
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}


def with_specials(tokenizer, adds_bos):
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in CONTROLS])
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    if adds_bos:
        bos = ("<s>", tokenizer.token_to_id("<s>"))
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[bos])
    return tokenizer


def byte_level(family):
    tokens, merges = trained(byte_level=True)
    # No merge builds "template": only a family that looks up whole words can reach it.
    vocabulary = numbered([*tokens, "template"])
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=family in WHOLE_WORDS))
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=family not in SPLITS)]
    if family in SPLITS:
        steps.insert(0, pre_tokenizers.Split(Regex(SPLITS[family]), "isolated"))
    if family == "laguna":
        steps.insert(0, pre_tokenizers.Split(Regex(r"(?:\r?\n)+(?!\r?\n)"), "merged_with_next"))
    if family == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if family.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    return with_specials(tokenizer, adds_bos=family in WHOLE_WORDS)


def sentencepiece():
    """Llama 2's pipeline. Any two tokens that spell a third may merge, in the order of the third's score."""
    tokens, _ = trained(byte_level=False)
    known = set(tokens)
    merges = [(t[:cut], t[cut:]) for t in tokens for cut in range(1, len(t)) if {t[:cut], t[cut:]} <= known]
    vocabulary = numbered([f"<0x{byte:02X}>" for byte in range(256)] + tokens)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return with_specials(tokenizer, adds_bos=True)


def gemma4():
    reference = sentencepiece()
    reference.normalizer = normalizers.Replace(" ", "▁")
    reference.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    return reference


def as_folder(tokenizer, tmp_path, **files):
    return write_folder(tmp_path / "model", {"tokenizer.json": tokenizer.to_str(), **files})


def as_gguf(tokenizer, tmp_path, family):
    keys = gguf_vocabulary(json.loads(tokenizer.to_str())) | {"ggml.bos_token_id": tokenizer.token_to_id("<s>")}
    if family == "llama":
        scores = [-float(index) for index in range(tokenizer.get_vocab_size())]
        keys |= {"ggml.model": "llama", "ggml.scores": scores, "ggml.merges": None}
    elif family == "gemma4":
        keys |= {"ggml.model": "gemma4", "ggml.add_bos_token": False}  # which is wrong, but files say it
    else:
        keys |= {"ggml.model": "gpt2", "ggml.pre": family}
    return write_gguf(tmp_path / "model.gguf", keys)


def assert_same_ids(build_dir, model, reference, texts=TEXTS):
    """Returns the probe's answer."""
    answer = ask_model(build_dir, model, texts=texts)
    assert "error" not in answer
    without_specials = Tokenizer.from_str(json.dumps(json.loads(reference.to_str()) | {"added_tokens": []}))
    for text, parsed, as_text in zip(texts, answer["parsed"], answer["as_text"], strict=True):
        assert parsed == reference.encode(text, add_special_tokens=False).ids, ascii(text[:200])
        assert as_text == without_specials.encode(text, add_special_tokens=False).ids, ascii(text[:200])
    assert answer["bos"] == reference.encode("").ids
    assert answer["size"] == reference.get_vocab_size()
    return answer


@pytest.mark.parametrize("layout", ["folder", "gguf"])
@pytest.mark.parametrize("family", [*SPLITS, "smollm", "gpt-2", "llama", "gemma4"])
def test_each_family(build_dir, tmp_path, family, layout):
    by_characters = {"llama": sentencepiece, "gemma4": gemma4}
    reference = by_characters[family]() if family in by_characters else byte_level(family)
    model = as_folder(reference, tmp_path) if layout == "folder" else as_gguf(reference, tmp_path, family)
    answer = assert_same_ids(build_dir, model, reference)
    if family in by_characters:
        assert answer["decoded"] == [text.replace("▁", " ") for text in TEXTS]
    else:
        assert answer["decoded"] == [unicodedata.normalize("NFC", t) if reference.normalizer else t for t in TEXTS]


@pytest.mark.parametrize("layout", ["folder", "gguf"])
def test_real_smollm2(build_dir, tmp_path, smollm2, layout):
    file = smollm2 / "tokenizer.json"
    model = smollm2
    if layout == "gguf":
        keys = gguf_vocabulary(json.loads(file.read_bytes())) | {"ggml.model": "gpt2", "ggml.pre": "smollm"}
        model = write_gguf(tmp_path / "model.gguf", keys)
    assert assert_same_ids(build_dir, model, Tokenizer.from_file(str(file)))["stops"] == [0, 2]


@pytest.mark.parametrize(("scheme", "split"), [("first", False), ("always", True), ("never", False)])
def test_metaspace(build_dir, tmp_path, scheme, split):
    reference = sentencepiece()
    reference.normalizer = None
    reference.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split)
    assert_same_ids(build_dir, as_folder(reference, tmp_path), reference)


def test_prefix_space_and_tokens_that_eat_spaces(build_dir, tmp_path):
    reference = byte_level("gpt-2")
    reference.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    reference.add_special_tokens([AddedToken("<l>", lstrip=True), AddedToken("<r>", rstrip=True)])
    texts = [*SAMPLES, "a \n<l> b <r>\u3000\n c", "<r> <l>", " <l><r> "]
    assert_same_ids(build_dir, as_folder(reference, tmp_path), reference, texts)


@pytest.mark.parametrize("family", ["qwen35", "laguna"])
def test_long_runs(build_dir, tmp_path, family):
    """Runs this long exceed PCRE2's default stack if a pattern backtracks through them."""
    reference = byte_level(family)
    runs = [unit * 30_000 for unit in (" ", "\n", " \n", "e", "=", "\u0323\u0301")]
    assert_same_ids(build_dir, as_folder(reference, tmp_path), reference, [f"a{run}b" for run in runs])


def test_stops_are_the_union_of_every_source(build_dir, tmp_path):
    reference = byte_level("qwen2")
    files = {
        "config.json": {"model_type": "llama", "eos_token_id": 5},
        "generation_config.json": {"eos_token_id": [7, 9]},
        "tokenizer_config.json": {"eos_token": {"content": "</s>"}},
    }
    named = [reference.token_to_id(token) for token in ("</s>", "<|im_end|>")]
    assert ask_model(build_dir, as_folder(reference, tmp_path, **files))["stops"] == [5, 7, 9, *named]

    keys = gguf_vocabulary(json.loads(reference.to_str())) | {"ggml.model": "gpt2", "ggml.pre": "qwen2"}
    keys |= {"ggml.eos_token_id": 3, "ggml.eot_token_id": 4, "ggml.eom_token_id": 6}
    assert ask_model(build_dir, write_gguf(tmp_path / "model.gguf", keys))["stops"] == [3, 4, 6, named[1]]


@pytest.mark.parametrize("wanted", [False, True])
def test_the_config_decides_about_bos(build_dir, tmp_path, wanted):
    reference = byte_level("qwen2" if wanted else "llama-bpe")
    files = {"tokenizer_config.json": {"add_bos_token": wanted, "bos_token": "<s>"}}
    bos = ask_model(build_dir, as_folder(reference, tmp_path, **files))["bos"]
    assert bos == ([reference.token_to_id("<s>")] if wanted else [])


def assert_refused(build_dir, cases):
    for (model, cause), answer in zip(cases, ask(build_dir, [{"model": str(m)} for m, _ in cases]), strict=True):
        assert cause in answer.get("error", ""), model
        assert "\n" not in answer["error"] and "; " in answer["error"]


def test_bad_gguf_tokenizers_are_refused(build_dir, tmp_path):
    good = {"model": "gpt2", "pre": "qwen2", "tokens": ["a", "b", "ab"], "token_type": [1, 1, 1], "merges": ["a b"]}
    changes = [
        ({"model": None}, "holds no tokenizer"),
        ({"model": "bert"}, "model 'bert' is not supported"),
        ({"pre": "tek\nken"}, "ken' is not supported"),
        ({"tokens": "ab"}, "'tokenizer.ggml.tokens' is missing"),
        ({"tokens": [1, 2, 3]}, "wrong type"),
        ({"tokens": ["a", "b", "x" * 5000]}, "5000 bytes long"),
        ({"token_type": [1]}, "1 entries for 3 tokens"),
        ({"token_type": [1, 1, -7]}, "unknown type"),
        ({"merges": ["ab"]}, "is no pair"),
        ({"merges": ["b a"]}, "needs a token that is missing"),
        ({"add_bos_token": True, "bos_token_id": 3}, "'BOS' has no valid id"),
        ({"model": "llama", "scores": [0.0, float("nan"), 0.0]}, "not a number"),
        ({"model": "llama", "scores": [0.0] * 3, "bos_token_id": 0}, "<0x00> is missing"),
    ]
    cases = [
        (write_gguf(tmp_path / f"{i}.gguf", {f"ggml.{key}": value for key, value in (good | change).items()}), cause)
        for i, (change, cause) in enumerate(changes)
    ]
    assert_refused(build_dir, cases)


def test_bad_json_tokenizers_are_refused(build_dir, tmp_path):
    model = {"type": "BPE", "vocab": {"a": 0}, "merges": []}
    to_bytes = {"type": "ByteLevel"}
    broken_split = {"type": "Split", "pattern": {"Regex": "(a"}, "behavior": "Isolated"}
    changes = [
        ({"model": model | {"type": "Unigram"}}, "model 'Unigram' is not supported"),
        ({"model": model | {"end_of_word_suffix": "</w>"}}, "'end_of_word_suffix' is not supported"),
        ({"model": model | {"vocab": {"a": 2_000_000_000}}}, "'a' has no valid id"),
        ({"model": model | {"vocab": {}}}, "vocabulary is empty"),
        ({"model": model | {"merges": [["a", 1]]}}, "wrong type"),
        ({"model": None}, "vocabulary is missing"),
        ({"added_tokens": [{"id": -1, "content": "<s>"}]}, "'<s>' has no valid id"),
        ({"normalizer": {"type": "Lowercase"}}, "normalizer 'Lowercase' is not supported"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "pre-tokenizer 'Whitespace' is not supported"),
        ({"pre_tokenizer": None}, "neither byte-level"),
        ({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [broken_split, to_bytes]}}, "does not compile"),
    ]
    good = {"model": model, "pre_tokenizer": to_bytes}
    cases = [(write_folder(tmp_path / str(i), {"tokenizer.json": good | c}), why) for i, (c, why) in enumerate(changes)]
    assert_refused(build_dir, [*cases, (write_folder(tmp_path / "bare", {}), "has no tokenizer.json")])
