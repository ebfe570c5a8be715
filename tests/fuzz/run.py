"""run.py PROGRAM SECONDS [PARSER...]: fuzzes each parser for so long. Corpora and findings stay beside the program."""

import json
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "tools"), str(ROOT / "tests/python")]

import gguf_file  # noqa: E402
import scripted_gguf  # noqa: E402
import test_chat_template  # noqa: E402
import test_dialects  # noqa: E402
import test_tool_calls  # noqa: E402
from servers import HI, TWO_CALLS, WEATHER  # noqa: E402

SIZES = {"hidden_size": 32, "head_dim": 64, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 1, "max_position_embeddings": 64, "rope_scaling": {"rope_type": "yarn", "factor": 2}}
GGUF_KEYS = {"embedding_length": 32, "attention.key_length": 64, "feed_forward_length": 32, "block_count": 1}
GGUF_KEYS |= {"attention.head_count": 1, "context_length": 64, "attention.sliding_window": 8, "expert_used_count": 1}
# Each module's names in the two layouts, and its shape.
MODULES = [("token_embd", "embed_tokens", (260, 32)), ("output_norm", "norm", (32,))] + [
    (f"blk.0.{gguf}", f"layers.0.{huggingface}", shape)
    for gguf, huggingface, shape in [
        ("attn_norm", "input_layernorm", (32,)),
        ("ffn_norm", "pre_feedforward_layernorm", (32,)),
        ("post_attention_norm", "post_attention_layernorm", (32,)),
        ("post_ffw_norm", "post_feedforward_layernorm", (32,)),
        *((f"attn_{x}", f"self_attn.{x}_proj", (64, 32)) for x in "qkv"),
        *((f"attn_{x}_norm", f"self_attn.{x}_norm", (64,)) for x in "qk"),
        ("attn_gate", "self_attn.g_proj", (1, 32)),
        ("attn_output", "self_attn.o_proj", (32, 64)),
        *((f"ffn_{x}", f"mlp.{x}_proj", (32, 32)) for x in ("gate", "up", "down")),
    ]
]
FAMILIES = ["llama", "qwen3", "gemma2", "gemma4", "laguna", "granite"]


def gguf_seeds():
    tensors = [(f"{name}.weight", shape[::-1], "f16") for name, _, shape in MODULES]
    experts = [(f"blk.0.ffn_{x}_exps.weight", (32, 32, 2), "f16") for x in ("gate", "up", "down")]
    experts.append(("blk.0.ffn_gate_inp.weight", (32, 2), "f32"))
    for family in FAMILIES:
        keys = {"general.architecture": family} | {f"{family}.{key}": value for key, value in GGUF_KEYS.items()}
        yield gguf_file.header(keys | gguf_file.byte_tokenizer("Hi"), tensors + experts * (family == "laguna"))


def safetensors_header(tensors):
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        begin, end = end, end + int(np.prod(shape)) * int(dtype[1:]) // 8
        header[f"model.{name}"] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    return json.dumps(header).encode()


def safetensors_seeds():
    tensors = {f"{name}.weight": ("F16", shape) for _, name, shape in MODULES}
    for family in FAMILIES:
        yield json.dumps(SIZES | {"model_type": family}).encode() + b"\0" + safetensors_header(tensors)
    awq = {"a.qweight": ("I32", (64, 2)), "a.qzeros": ("I32", (2, 2)), "a.scales": ("F16", (2, 16))}
    yield b'{"model_type": "llama", "quantization_config": {"quant_method": "awq"}}\0' + safetensors_header(awq)


def tokenizer_seeds():
    model = {"vocab": {"a": 0, "b": 1, "ab": 2, "▁": 3, "Ġ": 4, "<0x0A>": 5}, "merges": ["a b"], "byte_fallback": True}
    added = [{"id": 6, "content": "<s>", "special": True, "lstrip": True}]
    split = {"type": "Split", "pattern": {"Regex": r"\s+(?!\S)|\p{L}+"}, "behavior": "Isolated"}
    for steps in ([split, {"type": "ByteLevel"}], [{"type": "Metaspace", "replacement": "▁"}]):
        file = {"model": model, "added_tokens": added, "normalizer": {"type": "NFC"}}
        yield (
            json.dumps(file | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}).encode()
            + "\0ab é <s>b\n".encode()
        )


def template_seeds():
    expressions = (f"{{{{ [{line}] }}}}" for line in test_chat_template.EXPRESSIONS)
    return (text.encode() for text in (*expressions, *test_chat_template.STATEMENTS, *scripted_gguf.TEMPLATES.values()))


def reply_seeds():
    scripts = [*TWO_CALLS.values(), *(sum(dialect[2:], ()) for dialect in test_dialects.DIALECTS.values())]
    scripts += [slip.pieces for slip in test_tool_calls.SLIPS.values()]
    return (
        bytes([syntax, options]) + "".join(script).replace("weather", "f").encode()
        for script in scripts
        for syntax in range(8)
        for options in (2, 6)
    )


def arguments_seeds():
    yield rb'{"city": "a\u00e9\n\"", "days": -1.5e3, "kinds": ["b", null], "boat": {"city": true, "x": [{}]}}'


def request_seeds():
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    chat = [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": "x"}]
    items = [
        *HI,
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "x"},
    ]
    use = {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": "t"}, {"type": "tool_use", "id": "c", "name": "f", "input": {}}],
    }
    blocks = [*HI, use, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "x"}]}]
    bodies = [
        {
            "messages": chat,
            "tools": [WEATHER],
            "tool_choice": "auto",
            "n": 2,
            "stop": ["a"],
            "logit_bias": {"1": 2},
            "chat_template_kwargs": {"a": 1},
        },
        {"prompt": ["a", [1, 2]], "logprobs": 1, "max_tokens": 5, "seed": 1, "temperature": 0.5},
        {
            "input": items,
            "tools": [{"type": "function", **WEATHER["function"]}, {"type": "custom", "name": "f"}],
            "reasoning": {"effort": "low"},
        },
        {
            "messages": blocks,
            "system": "s",
            "max_tokens": 5,
            "tools": [{"name": "f", "input_schema": {}}],
            "thinking": {"type": "enabled", "budget_tokens": 2},
        },
    ]
    return (
        bytes([route]) + json.dumps(body | {"stream": stream}).encode()
        for route, body in enumerate(bodies)
        for stream in (False, True)
    )


def cache_seeds():
    yield b"TIDEPOOL" + struct.pack("<II", 1, 0) + bytes(72) + struct.pack("<QQ", 64, 0) + bytes(64)


SEEDS = {"gguf": gguf_seeds, "safetensors": safetensors_seeds, "tokenizer": tokenizer_seeds, "template": template_seeds}
SEEDS |= {"reply": reply_seeds, "arguments": arguments_seeds, "request": request_seeds, "cache": cache_seeds}


def prepare(folder, parser):
    for name in ("corpus", "folder"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[parser]()):
        (folder / f"corpus/seed-{number}").write_bytes(seed)
    (folder / "variables.json").write_text(json.dumps(test_chat_template.VARIABLES))
    (folder / "folder/config.json").write_text("{}")
    (folder / "folder/model.safetensors").write_bytes(struct.pack("<Q", 2) + b"{}")
    scripted_gguf.write(folder / "model.gguf", ["Hello"])


def main(program, seconds, *parsers):
    program = Path(program).resolve()
    failed = []
    for parser in parsers or SEEDS:
        folder = program.parent / "fuzz" / parser
        prepare(folder, parser)
        options = [
            f"--parser={parser}",
            f"-max_total_time={seconds}",
            "-timeout=60",
            "-verbosity=0",
            "-print_final_stats=1",
        ]
        if subprocess.run([program, *options, "corpus"], cwd=folder).returncode != 0:
            failed.append(str(folder))
    sys.exit(f"findings are in {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
