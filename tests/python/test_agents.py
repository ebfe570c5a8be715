"""The real Codex and Claude Code, and whatever else needs a network that has loopback only."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import ByteLevelBPETokenizer

import scripted_gguf

DOCS = Path(__file__).parents[2] / "docs"
COMMAND = "cat tide.txt"
CALLS = {
    ("codex", "brief"): {"exec_command": {"cmd": COMMAND}},
    ("codex", "defaults"): {"exec": {"input": f"text(await tools.exec_command({{cmd: '{COMMAND}'}}))"}},
    ("claude", "brief"): {"Bash": {"command": COMMAND}},
    ("claude", "defaults"): {"ToolSearch": {"query": "select:WebFetch"}, "Bash": {"command": COMMAND}},
}


@pytest.fixture
def with_words(monkeypatch):
    """Gives scripted models tokens for common words. Byte by byte, an agent's instructions take the CPU a minute."""
    trained = ByteLevelBPETokenizer()
    trained.train([str(page) for page in sorted(DOCS.rglob("*.md"))], vocab_size=3800, show_progress=False)
    merges = json.loads(trained.to_str())["model"]["merges"]
    usual = scripted_gguf.byte_tokenizer

    def tokenizer(*arguments):
        keys = usual(*arguments)
        words = list(dict.fromkeys(map("".join, merges)))
        keys["tokenizer.ggml.tokens"] += words
        keys["tokenizer.ggml.token_type"] += [1] * len(words)
        keys["tokenizer.ggml.merges"] += map(" ".join, merges)
        return keys

    monkeypatch.setattr(scripted_gguf, "byte_tokenizer", tokenizer)


@pytest.mark.usefixtures("with_words")
@pytest.mark.parametrize(("agent", "settings"), CALLS)
def test_an_agent_runs_a_tool_and_sends_back_its_result(offline, build_dir, tmp_path, agent, settings):
    pieces = ["<think>", "Run it.", "</think>"]
    for name, arguments in CALLS[agent, settings].items():
        call = json.dumps({"name": name, "arguments": arguments})
        pieces += ["<tool_call>", call[:35], call[35:], "</tool_call>"]
    model = tmp_path / "model.gguf"
    scripted_gguf.write(model, pieces, context=131072)
    driver = [sys.executable, Path(__file__).with_name("agent_driver.py"), agent, settings, build_dir, model, tmp_path]
    result = subprocess.run([*offline, *driver], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    posts = [request for request in report["requests"] if request["body"]]
    assert {request["status"] for request in posts} == {200}, result.stderr
    history = json.dumps([request["body"].get("input") or request["body"]["messages"] for request in posts])
    assert "tide-42" in history, result.stderr
    if settings == "defaults":
        assert {"codex": "additional_tools", "claude": "tool_reference"}[agent] in history
    (first, _), (_, found), *_ = re.findall(r"(\d+) prompt tokens, (\d+) cached", report["log"])
    assert int(found) >= int(first) - 8, report["log"]  # all but the opening of the reply


@pytest.mark.parametrize("key", [[], ["--api-key", "sesame"]])
def test_listening_widely_without_a_key_is_warned_of(offline, on_cpu, recall_model, key):
    command = on_cpu.command("serve", recall_model, "-q", "--host", "0.0.0.0", *key)
    server = subprocess.Popen([*offline, *command], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert "0.0.0.0:8000" in server.stdout.readline()
    server.terminate()
    assert ("anyone who can reach" in server.communicate()[1]) == (not key)


def test_the_manuals_clients(offline, on_cpu, scripted_model, tmp_path):
    manual = (DOCS / "clients.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    model = scripted_model("<tool_call>", '\n{"name": "City", ', '"arguments": {"name": "Oslo"}}\n', "</tool_call>")
    script = f"""
import subprocess
server = subprocess.Popen({on_cpu.command("serve", model)}, stdout=subprocess.PIPE)
try:
    server.stdout.readline()
    for example in {examples}:
        exec(example, {{"__name__": "example"}})
finally:
    server.terminate()"""
    result = subprocess.run([*offline, sys.executable, "-c", script], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Oslo") == len(examples) == 4
    assert result.stdout.endswith("\nOslo\n")
