"""Running tests/probes/text_probe.cpp, and writing models that hold a tokenizer and no weights to speak of."""

import json
import subprocess

import gguf
import numpy as np
from safetensors.numpy import save_file


def ask(build_dir, requests):
    done = subprocess.run([build_dir / "text_probe"], input=json.dumps(requests).encode(), capture_output=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def ask_model(build_dir, model, **request):
    return ask(build_dir, [{"model": str(model), **request}])[0]


def write_folder(folder, files):
    """`files` maps names to text, or to what is written as JSON."""
    folder.mkdir()
    save_file({"model.norm.weight": np.ones(4, np.float32)}, folder / "model.safetensors")
    for name, content in {"config.json": {"model_type": "llama"}, **files}.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return folder


def write_gguf(path, keys):
    """`keys` are those under "tokenizer.". One whose value is None is left out."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(f"tokenizer.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def gguf_vocabulary(tokenizer_json):
    """The tokens, types and merges of a tokenizer.json, as a converter to GGUF lists them."""
    model, added = tokenizer_json["model"], tokenizer_json["added_tokens"]
    ids = model["vocab"] | {token["content"]: token["id"] for token in added}
    tokens = sorted(ids, key=ids.get)
    types = {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    types |= {t["content"]: gguf.TokenType.CONTROL if t["special"] else gguf.TokenType.USER_DEFINED for t in added}
    return {
        "ggml.tokens": tokens,
        "ggml.token_type": [int(types.get(token, gguf.TokenType.NORMAL)) for token in tokens],
        "ggml.merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]],
    }
