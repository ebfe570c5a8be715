"""Drafters' files and forward passes, against PyTorch. That no drafter changes a reply is in the engine's own tests."""

import copy
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import gguf_file
import train_drafter
from tiny_models import TOKENS, VOCABULARY, random_weights

TARGET = "qwen35-ratio3-multimodal"
TOP, PROMPT = 8, 190
TENSORS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "layers.": "blk.",
}


class TextModel:
    """The part of a multimodal model that train_drafter calls."""

    def __init__(self, model):
        self.model, self.lm_head = model.model.language_model, model.lm_head
        self.get_input_embeddings = model.get_input_embeddings


@pytest.fixture(scope="module")
def dflash():
    kinds = ["sliding_attention", "full_attention"]
    config = train_drafter.Config(256, 4, len(VOCABULARY), [1, 0], 200, kinds, 256, sliding_window=50, rope_theta=1e7)
    drafter = train_drafter.Drafter(config)
    torch.manual_seed(1)
    for name, parameter in drafter.named_parameters():
        parameter.data = random_weights(name, parameter.shape, "dflash").bfloat16().float()
    return drafter


def save_gguf(drafter, path, architecture, names, keys, other_keys=None):
    arrays = {}
    for name, weight in drafter.state_dict().items():
        for old, new in TENSORS.items():
            name = name.replace(old, new)
        module = name.removesuffix(".weight")
        arrays[f"{({'norm': 'output_norm'} | names).get(module, module)}.weight"] = weight.numpy()
    meta = {f"{architecture}.{key}": value for key, value in keys.items()} | (other_keys or {})
    gguf_file.save(path, {"general.architecture": architecture} | meta, arrays)
    return path


def write(drafter, layout, folder):
    """The flags that name the drafter in that layout."""
    path = folder / "drafter.gguf"
    window = {"attention.sliding_window": 50, "attention.sliding_window_pattern": [1, 0]}
    lucebox = {"fc": "dflash.fc", "hidden_norm": "dflash.hidden_norm"}
    own = {"dflash.block_size": 8, "dflash.mask_token_id": 200}
    if layout == "safetensors":
        drafter.save(folder)
        return ["--draft", folder]
    if layout == "llama.cpp":
        keys = {"block_size": 8, "target_layers": [2, 1], "rope.freq_base": 1e7} | window
        mask = {"tokenizer.ggml.mask_token_id": 200}
        return ["--draft", save_gguf(drafter, path, "dflash", {"hidden_norm": "enc.output_norm"}, keys, mask)]
    if layout == "lucebox":
        keys = {"dflash.target_layer_ids": [1, 0], "rope.freq_base": 1e7} | own | window
        return ["--draft", save_gguf(drafter, path, "qwen35-dflash-draft", lucebox, keys)]
    # Every known mistake: no window, no capture ids, the wrong base, the target's depth, another drafter's sizes.
    keys = {"rope.freq_base": 1e6, "dflash.n_target_layers": 4, "embedding_length": 5120, "block_count": 5} | own
    keys |= {"attention.head_count": 32, "attention.key_length": 128, "feed_forward_length": 17408}
    beellama = {"fc": "dflash_fc", "hidden_norm": "dflash_hidden_norm"}
    return ["--draft", save_gguf(drafter, path, "dflash-draft", beellama, keys), "--draft-swa", 50]


@pytest.mark.parametrize("layout", ["safetensors", "llama.cpp", "lucebox", "mistaken"])
def test_dflash_agrees_with_pytorch(tidepool, tiny_model, dflash, layout, tmp_path):
    target = tiny_model(TARGET)
    if layout == "mistaken":
        dflash = copy.deepcopy(dflash)
        dflash.config.target_layer_ids = [1, 1]  # the default for two captures of four layers
    with torch.no_grad():
        logits = dflash(TextModel(target.model), torch.tensor(TOKENS)[None], torch.tensor([[len(TOKENS) - 1]]))
    wanted = logits[0, 0].log_softmax(-1).numpy()
    guesses = tidepool.guesses(target.folder, TOKENS, PROMPT, *write(dflash, layout, tmp_path)).reshape(-1, TOP, 2)
    tokens, logprobs = guesses[..., 0].astype(int), guesses[..., 1]
    bound = 0.02 if tidepool.on_gpu else 0.005  # the logits have a deviation of 1, and f16 a roundoff of 0.0005
    assert np.abs(logprobs - np.take_along_axis(wanted, tokens, 1)).max() < bound
    assert np.abs(np.sort(logprobs) - np.sort(wanted)[:, -TOP:]).max() < bound


def predicted_chain(target, count):
    """Greedy tokens of the prediction head, from transformers' own block."""
    text = TextModel(target.model)
    weights = {name: w.float() for name, w in load_file(target.folder / "model.safetensors").items()}
    block = text.model.layers[-1]  # of which the head's is a copy

    def norm(name, rows):
        return torch.nn.functional.rms_norm(rows, rows.shape[-1:], 1 + weights[f"mtp.{name}.weight"], 1e-5)

    tokens = list(TOKENS)
    states = text.model(torch.tensor([tokens[:-1]])).last_hidden_state
    states = torch.cat([torch.zeros_like(states[:, :1]), states], 1)
    for _ in range(count):
        embedded = text.get_input_embeddings()(torch.tensor([tokens]))
        joined = torch.cat([norm("pre_fc_norm_embedding", embedded), norm("pre_fc_norm_hidden", states)], -1)
        rows = joined @ weights["mtp.fc.weight"].T
        angles = text.model.rotary_emb(rows, torch.arange(len(tokens)).expand(3, 1, -1))
        causal = torch.full((len(tokens),) * 2, -torch.inf).triu(1)
        out = norm("norm", block(rows, position_embeddings=angles, attention_mask=causal[None, None]))[:, -1:]
        tokens.append(int(text.lm_head(out).argmax()))
        states = torch.cat([states, out], 1)
    return tokens[-count:]


@pytest.mark.parametrize("layout", ["folder", "gguf"])
def test_prediction_head_agrees_with_pytorch(tidepool, tiny_model, layout):
    target = tiny_model(TARGET)
    with torch.no_grad():
        wanted = predicted_chain(target, 6)
    flags = ("--draft", "mtp", "--draft-max", 6)
    assert list(tidepool.guesses(getattr(target, layout), TOKENS, PROMPT, *flags)) == wanted


def test_lookup_on_a_real_model_gives_the_same_reply_in_fewer_steps(on_cpu, smollm2):
    lines = "".join(f"def limit_{i}():\n    return {i * 7}\n\n" for i in range(5))
    run = ("run", smollm2, "--raw", "-p", f"{lines}# The same again\n\ndef limit_0", "--max-tokens", 40, "--temp", 0)
    plain = on_cpu.json(*run, "--draft", "off")
    assert plain["tokens_per_step"] == 1
    for flags in ((), ("--draft", "lookup", "--draft-fixed")):
        drafted = on_cpu.json(*run, *flags)
        assert drafted["tokens"] == plain["tokens"]
        assert drafted["tokens_per_step"] > 2


def test_speculation_does_not_run_past_the_end_and_is_reported(scripted_server, scripted_model):
    pieces = ("Yes", ",", " red", " green", " blue", ".")
    server = scripted_server(pieces, "--draft", scripted_model(*pieces), "--draft-fixed")
    reply = server.chat()
    assert reply["choices"][0]["message"]["content"] == "Yes, red green blue."
    assert reply["timings"]["tokens_per_step"] == len(pieces)
    assert f"tidepool_accepted_tokens_total {len(pieces) - 1}\n" in server.open("/metrics").read().decode()
    stopped = server.chat(stop="d gr")
    assert stopped["choices"][0]["message"]["content"] == "Yes, re"
    assert stopped["usage"]["completion_tokens"] == 4


def test_bench_times_rounds_and_replies(on_cpu, tiny_model, dflash, tmp_path):
    bench = ("bench", tiny_model(TARGET).folder, *write(dflash, "safetensors", tmp_path), "--ddtree", "--decode", 8)
    assert on_cpu.json(*bench, "--prompt", 0)["round"]["plain_steps"] > 0
    reply = on_cpu.json(*bench, "-f", "-", "--seed", 1, input="Hello")
    assert reply["tokens_per_step"] >= 1
    assert reply["plain_decode_tok_s"] > 0
    assert "nothing to time" in on_cpu.call(*bench[:-1], 1, "-f", "-", input="Hello").stderr


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"vocab_size": 1000}, ["vocabulary is 1000", f"is {len(VOCABULARY)}"]),
        ({"num_target_layers": 64}, ["layers is 64", "is 4"]),
        ({"dflash_config": {"target_layer_ids": [1, 9], "mask_token_id": 0}}, ["layers is 10", "is 4"]),
        ({"dflash_config": {"target_layer_ids": [1], "mask_token_id": 0}}, ["1 captures", "for 2"]),
        ({"dflash_config": {"mask_token_id": 248070}}, ["mask token is 248070"]),
        ({"architectures": ["DFlash2DraftModel"]}, ["DFlash2DraftModel", "not supported"]),
    ],
)
def test_a_drafter_for_another_target_is_refused(on_cpu, tiny_model, dflash, tmp_path, change, words):
    flags = write(dflash, "safetensors", tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    message = on_cpu.refusal("inspect", tiny_model(TARGET).folder, *flags)
    assert all(word in message for word in words), message


def test_a_drafter_with_a_tensor_that_would_go_unused_is_refused(on_cpu, tiny_model, dflash, tmp_path):
    def with_tensor(name):
        drafter = copy.deepcopy(dflash)
        drafter.add_module(name, torch.nn.Linear(32, 4, bias=False))
        return ("inspect", tiny_model(TARGET).folder, *write(drafter, "llama.cpp", tmp_path))

    assert "selector.weight" in on_cpu.refusal(*with_tensor("selector"))
    assert on_cpu.call(*with_tensor("token_embd")).returncode == 0


def test_other_mismatches_are_refused(on_cpu, tiny_model, smollm2, dflash, tmp_path):
    flags = write(dflash, "safetensors", tmp_path)
    dense = tiny_model("qwen2").folder
    message = on_cpu.refusal("inspect", smollm2, *flags)
    assert all(word in message for word in ("hidden size is 256", "is 576", str(smollm2), str(tmp_path)))
    assert "another vocabulary" in on_cpu.refusal("inspect", smollm2, "--draft", dense)
    assert "recurrent layers" in on_cpu.refusal("inspect", dense, "--draft", tiny_model(TARGET).folder)
    assert "no multi-token" in on_cpu.refusal("inspect", dense, "--draft", "mtp")
    assert "lookup, mtp or head" in on_cpu.refusal("inspect", dense, "--draft", "lokup")
    assert "policy exact" in on_cpu.refusal("inspect", dense, "--draft", "head")
    assert "needs a DFlash" in on_cpu.refusal("inspect", dense, "--draft", "lookup", "--ddtree")
    assert "1 to 63" in on_cpu.refusal("inspect", dense, *flags, "--ddtree-budget", 64)
