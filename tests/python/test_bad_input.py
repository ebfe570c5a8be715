"""Bad input ends in one line with the cause and the remedy, and a non-zero exit: see Tidepool.refusal."""

import json
import random
import re
import shutil

import pytest

import synth_gguf

PROMPT = ("-p", "hello", "--max-tokens", 1)


@pytest.mark.parametrize("command", ["run", "inspect", "tokenize", "bench"])
@pytest.mark.parametrize("size", [0, 20, 3000, -100])
def test_a_truncated_model(on_cpu, recall_model, tmp_path, command, size):
    (tmp_path / "cut.gguf").write_bytes(recall_model.read_bytes()[:size])
    line = on_cpu.refusal(command, tmp_path / "cut.gguf", *(("-p", "hi") if command in ("run", "tokenize") else ()))
    assert "cut.gguf is truncated" in line


def test_a_model_or_drafter_that_lacks_attention(on_cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(synth_gguf, "NOISE_BYTES", 1 << 18)
    for layers in (3, 4):
        shape = synth_gguf.Shape("qwen35", layers, 64, 64, 2, 1, 256, 320, 1024, delta_v_heads=16)
        tensors = list(synth_gguf.tensors(shape, "q8_0"))
        synth_gguf.write(tmp_path / f"{layers}.gguf", tensors, synth_gguf.metadata("small", shape))
    assert "no attention layer" in on_cpu.refusal("run", tmp_path / "3.gguf", *PROMPT)
    tensors, keys = synth_gguf.dflash(shape, "q8_0")
    keys["dflash-draft.dflash.target_layer_ids"] = [0, 1, 1, 2, 3]
    for lost in ("blk.0.attn_q.weight", "blk.2.attn_q.weight"):
        synth_gguf.write(tmp_path / "drafter.gguf", [each for each in tensors if each[0] != lost], keys)
        assert lost in on_cpu.refusal("run", tmp_path / "4.gguf", *PROMPT, "--draft", tmp_path / "drafter.gguf")


def test_an_unreadable_template_leaves_raw_text(on_cpu, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("qwen2").folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages }}", encoding="utf-16")
    assert "UTF-16" in on_cpu.refusal("run", folder, *PROMPT)
    assert on_cpu.call("run", folder, "--raw", *PROMPT).returncode == 0


def test_a_damaged_header_is_refused_or_harmless(on_cpu, tiny_model, tmp_path):
    intact = tiny_model("qwen35-ratio2").gguf.read_bytes()
    settings = range(intact.index(b"tokenizer.ggml.tokens") + 100)
    rest = range(intact.index(b"tokenizer.ggml.merges"), intact.index(b"token_embd.weight") + 100)
    rng = random.Random(0)
    path = tmp_path / "damaged.gguf"
    path.write_bytes(intact)
    with path.open("r+b", buffering=0) as file:
        for at in rng.sample(settings, 120) + rng.sample(rest, 40):
            file.seek(at)
            file.write(bytes([intact[at] ^ 1 << rng.randrange(8)]))
            if on_cpu.call("run", path, *PROMPT, "--max-ctx", 64).returncode != 0:
                on_cpu.refusal("run", path, *PROMPT, "--max-ctx", 64)
            file.seek(at)
            file.write(intact[at : at + 1])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported"),
        ({"model_type": "two\nlines"}, "is not supported"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"rope_type": "two\nlines"}}, "RoPE"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"hidden_size": 512}, "512"),
        ({"hidden_size": "large"}, "hidden_size"),
        ({"intermediate_size": -1}, "intermediate_size"),
        ({"num_hidden_layers": 3}, "layers.2"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_attention_heads": 8, "num_key_value_heads": 4}, "32"),
        ({"num_key_value_heads": 3}, "3"),
        ({"rms_norm_eps": -1}, "eps"),
    ],
    ids=str,
)
def test_an_unsupported_or_wrong_config(on_cpu, tiny_model, tmp_path, change, words):
    folder = shutil.copytree(tiny_model("qwen2").folder, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    assert words in on_cpu.refusal("run", folder, *PROMPT).replace(str(folder), "")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("fault", ["missing", "cut"])
def test_an_incomplete_folder(on_cpu, tiny_model, tmp_path, name, fault):
    folder = shutil.copytree(tiny_model("qwen2").folder, tmp_path / "model")
    if fault == "cut":
        (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    else:
        (folder / name).unlink()
    wanted = "template" if (name, fault) == ("tokenizer_config.json", "missing") else name
    assert wanted in on_cpu.refusal("run", folder, *PROMPT)


def test_a_model_that_is_not_there(on_cpu, tmp_path):
    assert "absent.gguf" in on_cpu.refusal("run", tmp_path / "absent.gguf", *PROMPT)


@pytest.mark.parametrize(
    ("flag", "value", "remedy"),
    [
        ("--device", "tpu", "cuda:N"),
        ("--device", "two\nlines", "cuda:N"),
        ("--threads", "0", "from 1"),
        ("--kvflash", "lots", "auto or off"),
        ("--kvflash", "-5", "auto or off"),
        ("--kvflash-policy", "best", "head"),
        ("--cache-type-k", "q3", "q8_0"),
        ("--gpu-memory", "24X", "24G"),
        ("--host-memory", "1e99G", "24G"),
        ("--max-ctx", "99999999999999999999", "number of tokens"),
        ("--temperature", "nan", "number"),
        ("--top-p", "1.5", "from 0 to 1"),
        ("--max-tokens", "", "number"),
        ("--no-such-flag", "1", "--help"),
    ],
)
def test_an_unknown_flag_value(on_cpu, recall_model, flag, value, remedy):
    line = on_cpu.refusal("run", recall_model, "-p", "hi", flag, value)
    assert flag in line and remedy in line


def test_a_gpu_that_is_not_there(on_cpu, recall_model):
    assert "--device" in on_cpu.refusal("run", recall_model, *PROMPT, "--device", "cuda:200")


def test_a_prompt_beyond_the_window(tidepool, recall_model):
    line = tidepool.refusal("run", recall_model, "-p", "x" * 600, "--max-ctx", 512)
    assert "600" in line and "512" in line and "--max-ctx" in line


def test_an_empty_prompt(on_cpu, recall_model):
    assert "empty" in on_cpu.refusal("run", recall_model, "-p", "")


def test_too_little_host_memory_names_a_window_that_fits(tidepool, recall_model):
    settings = ["run", recall_model, *PROMPT, "--kvflash", 1024, "--host-memory", "16M"]
    line = tidepool.refusal(*settings, "--max-ctx", 262144)
    assert "--host-memory" in line
    report = tidepool.json(*settings, *re.search(r"--max-ctx \d+", line)[0].split())
    assert 8 << 20 < report["memory"]["host_bytes"] <= 16 << 20


def test_too_little_device_memory(tidepool, tmp_path):
    # Sixteen million tokens of a 27B model take over 500 GiB.
    model = tmp_path / "27b.gguf"
    synth_gguf.write_hollow("qwen3.6-27b", model)
    line = tidepool.refusal("run", model, *PROMPT, "--kvflash", "off", "--max-ctx", 1 << 24)
    assert "memory" in line
    if tidepool.on_gpu:
        assert "--gpu-memory" in tidepool.refusal("run", model, *PROMPT, "--gpu-memory", "1G")


@pytest.mark.parametrize("contents", [b"%PDF-1.7\n", b"\x89PNG\r\n", random.Random(0).randbytes(4096)], ids=len)
def test_a_binary_file_is_refused_by_name(on_cpu, recall_model, tmp_path, contents):
    (tmp_path / "notes.txt").write_bytes(contents)
    line = on_cpu.refusal("run", recall_model, "-f", tmp_path / "notes.txt")
    assert "notes.txt" in line and "not text" in line


def test_a_file_that_cannot_be_read(on_cpu, recall_model, tmp_path):
    assert "absent.txt" in on_cpu.refusal("run", recall_model, "-f", tmp_path / "absent.txt")
    assert "folder" in on_cpu.refusal("run", recall_model, "-f", tmp_path)
