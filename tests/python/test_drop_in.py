"""Command lines and variables that were written for dflash_server, kvboost-server and llama-server."""

import os

import pytest

from servers import HELLO, HELLO_TEXT, Server, content

# Each has every flag of its server that needs no further file.
DFLASH = """MODEL --host 127.0.0.1 --model-name tide --no-cors --max-ctx 2048 --chunk 128 --fa-window 0 --draft MODEL
    --draft-swa 0 --lazy-draft --fast-rollback --no-fast-rollback --verify-width 8 --cache-type-k q4_0
    --cache-type-v tq3_0 --kvflash 1024 --kvflash-policy qk --kvflash-tau 64 --prefill-compression off
    --prefill-threshold 32000 --prefill-keep-ratio 0.05 --prefill-curve 10000:0.5 40000:0.2 --prefill-skip-park
    --prefix-cache-slots 32 --prefill-cache-slots 0 --disk-prefix-cache full --disk-prefix-cache-compress
    --kv-cache-dir FOLDER --kv-cache-budget 4096 --kv-cache-min-tokens 512 --kv-cache-interval 10240
    --kv-cache-cold-max 10240 --default-max-tokens 1000 --think-max-tokens 500 --hard-limit-reply-budget 100
    --reasoning-effort-x-high 900 --target-device auto:0 --draft-device auto:0 --peer-access --draft-ipc-bin x
    --draft-ipc-work-dir x --draft-ipc-ring-cap 1 --target-shard-ipc-bin x --target-shard-ipc-work-dir x --spark
    --spark-vram 12 --spark-slots 4 --freq --collect-routing x --adaptive-experts 0.8 --ds4-fused-decode
    --ds4-expert-top-k 0 --ds4-prefill exact"""
KVBOOST = """--model MODEL --model-name tide --dtype float16 --backend default --max-cache-bytes 2e9 --chunk-size 128
    --recompute-strategy none --kv-cache-bits 4 --sink-tokens 0 --overlap-k 0 --block-size 16 --num-blocks 4096
    --workers 1 --batch-window-ms 20 --max-batch-size 8 --max-queue-size 256 --warm -m --log-level info
    --quantization none --use-slow-tokenizer --max-memory {"0":"7GiB"} --prefill-chunk-size 0 --awq-streaming
    --streaming-mode partial_resident --keep-first-k 4 --keep-last-k 4 --streaming-quant-kernel auto
    --speculative-draft-model MODEL --speculative-gamma 5 --speculative-mode greedy --speculative-tree
    --speculative-tree-max-depth 6 --release-cache-after-request --no-oom-planning --auto-truncate
    --planner-safety-margin 0.15 --max-tokens 100 --enable-auto-tool-choice --tool-call-parser hermes
    --always-warm Hi"""
LLAMA = "-m MODEL -c 2048 -ngl 99 -ctk f16 -ctv q4_0 -fa on -np 2 -t 1 --jinja --jinja --alias=tide -n -1 --seed -1"

PLANS = {
    DFLASH: ["length 2048", "pool 1024, keys q4_0, values tq3_0", "steps of 128", "qk:", "up to 7 tokens"],
    KVBOOST: ["keys q4_0, values q4_0", "8 at once", "up to 5 tokens", "warmed"],
    LLAMA: ["length 2048", "keys f16, values q4_0", "2 at once", "1 threads"],
}


class Serving:
    """In place of the programs: `serve`, with a line of flags and no MODEL argument of our own."""

    def __init__(self, programs, line, **names):
        self.programs, self.words = programs, [names.get(word, word) for word in line.split()]

    def command(self, name, model, *flags):
        return self.programs.command(name, *self.words, *flags)


@pytest.mark.parametrize("line", PLANS, ids=["dflash_server", "kvboost-server", "llama-server"])
def test_a_command_line_serves_as_it_says(on_cpu, scripted_model, line, tmp_path):
    with Server(Serving(on_cpu, line, MODEL=scripted_model(*HELLO), FOLDER=tmp_path), None) as server:
        assert content(server.chat()) == HELLO_TEXT
        assert server.json("/v1/models")["data"][0]["id"] == "tide"
    assert [part for part in PLANS[line] if part not in server.log()] == []
    notes = [each.split()[1] for each in server.log().splitlines() if "has no effect" in each]
    assert len(notes) == len(set(notes)) > 2
    assert set(notes) < set(line.split())
    assert any(tmp_path.rglob("*.chunk")) == (line == DFLASH)


def test_variables_count_unless_a_flag_says_otherwise(on_cpu, scripted_model):
    variables = {"DFLASH27B_KV_V": "q5_0", "DFLASH27B_KV_TQ3": "0", "DFLASH27B_KV_Q4": "1", "DFLASH27B_KV_F16": "1"}
    variables |= {"DFLASH_KVFLASH": "auto", "DFLASH_KVFLASH_MAX_POOL": "768", "DFLASH_KVFLASH_POLICY": "qk"}
    variables |= {"DFLASH_KVFLASH_TAU": "", "DFLASH_FP_USE_BSA": "1"}
    with Server(on_cpu, scripted_model(*HELLO), "--kvflash-policy", "lru", env=os.environ | variables) as server:
        for part in ("pool 768, keys q4_0, values q5_0", "lru:", "DFLASH_FP_USE_BSA has no effect"):
            assert part in server.log()


def test_a_repository_and_a_file_make_one_name(on_cpu, scripted_model, monkeypatch, tmp_path):
    model = scripted_model(*HELLO)
    with Server(
        Serving(on_cpu, "--model FOLDER --gguf-file FILE", FOLDER=model.parent, FILE=model.name), None
    ) as server:
        assert content(server.chat()) == HELLO_TEXT
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    assert "org/name" in on_cpu.refusal("serve", "-hf", "org/name:Q8_0", "--port", 0)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--target-devices", "cuda:0,hip:0"), "NVIDIA GPUs and on CPUs"),
        (("--device", "mps"), "'mps' is not supported"),
        (("-c", "many"), "'many'"),
        (("--device", "cpu", "-ngl"), "-ngl needs a value"),
        (("--gguf-file", "x.gguf"), "no repository"),
        (("--no-such-flag",), "--no-such-flag"),
    ],
    ids=str,
)
def test_what_is_refused(on_cpu, flags, words):
    assert words in on_cpu.refusal("serve", "model.gguf", *flags)
