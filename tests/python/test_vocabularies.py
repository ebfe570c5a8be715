"""The vocabularies that Alibaba, Meta and Mistral publish, as GGUF metadata, against the libraries that they use."""

import ast
import base64
import json
import unicodedata
from importlib.metadata import distribution

import gguf
import pytest
import sentencepiece
import tiktoken

from gguf_file import byte_tokens
from test_tokenizer import TEXTS
from text_support import ask_model, write_gguf


def published(package, path):
    return distribution(package).locate_file(path)


def from_tiktoken(package, vocabulary, source):
    """The tokens by rank, and the pattern in the maker's own source."""
    tokens = [base64.b64decode(line.split()[0]) for line in published(package, vocabulary).read_bytes().splitlines()]
    nodes = ast.walk(ast.parse(published(package, source).read_text()))
    (pattern,) = (node.value for node in nodes if isinstance(node, ast.Constant) and r"\p{N}" in str(node.value))
    return tokens, pattern


def from_tekken():
    file = json.loads(published("mistral-common", "mistral_common/data/tekken_240911.json").read_bytes())
    size = file["config"]["default_vocab_size"] - file["config"]["default_num_special_tokens"]
    return [base64.b64decode(token["token_bytes"]) for token in file["vocab"][:size]], file["config"]["pattern"]


def from_llama(version):
    return from_tiktoken("llama-models", *(f"llama_models/{version}/tokenizer.{end}" for end in ("model", "py")))


BYTE_LEVEL = {
    "qwen2": lambda: from_tiktoken(
        "dashscope", "dashscope/resources/qwen.tiktoken", "dashscope/tokenizers/qwen_tokenizer.py"
    ),
    "llama-bpe": lambda: from_llama("llama3"),
    "gpt-4o": lambda: from_llama("llama4"),
    "tekken": from_tekken,
}


def assert_ids(build_dir, model, encode, texts):
    for text, ids in zip(texts, ask_model(build_dir, model, texts=texts)["as_text"], strict=True):
        assert ids == encode(text), ascii(text)


@pytest.mark.parametrize("family", BYTE_LEVEL)
def test_a_byte_level_vocabulary(build_dir, tmp_path, family):
    tokens, pattern = BYTE_LEVEL[family]()
    ranks = {token: rank for rank, token in enumerate(tokens)}
    reference = tiktoken.Encoding(family, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    letters = dict(enumerate(byte_tokens()))
    spelled = [token.decode("latin-1").translate(letters) for token in tokens]
    known = set(spelled)
    merges = [
        f"{t[:cut]} {t[cut:]}" for t in spelled for cut in range(1, len(t)) if t[:cut] in known and t[cut:] in known
    ]
    keys = {"model": "gpt2", "pre": family, "tokens": spelled, "token_type": [1] * len(tokens), "merges": merges}
    model = write_gguf(tmp_path / "model.gguf", {f"ggml.{k}": v for k, v in (keys | {"add_bos_token": False}).items()})
    texts = [unicodedata.normalize("NFC", text) for text in TEXTS] if family == "qwen2" else TEXTS
    assert_ids(build_dir, model, reference.encode_ordinary, texts)


@pytest.mark.parametrize("name", ["tokenizer.model.v1", "mistral_instruct_tokenizer_241114.model.v7"])
def test_a_sentencepiece_vocabulary(build_dir, tmp_path, name):
    reference = sentencepiece.SentencePieceProcessor(str(published("mistral-common", f"mistral_common/data/{name}")))
    ids, kind = range(reference.vocab_size()), gguf.TokenType
    tests = {kind.UNKNOWN: reference.is_unknown, kind.CONTROL: reference.is_control, kind.BYTE: reference.is_byte}
    keys = {
        "ggml.model": "llama",
        "ggml.tokens": [reference.id_to_piece(i) for i in ids],
        "ggml.scores": [reference.get_score(i) for i in ids],
        "ggml.token_type": [int(next((k for k, test in tests.items() if test(i)), kind.NORMAL)) for i in ids],
        "ggml.bos_token_id": reference.bos_id(),
    }
    assert_ids(build_dir, write_gguf(tmp_path / "model.gguf", keys), reference.encode, TEXTS)
