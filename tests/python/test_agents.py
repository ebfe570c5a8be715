"""The real Codex and Claude Code, and whatever else needs a network that has loopback only."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = "echo tide-$((6 * 7))"
CALLS = {"codex": ("exec_command", {"cmd": COMMAND}), "claude": ("Bash", {"command": COMMAND})}


@pytest.mark.parametrize("agent", CALLS)
def test_an_agent_runs_a_tool_and_sends_back_its_result(offline, build_dir, scripted_model, tmp_path, agent):
    name, arguments = CALLS[agent]
    call = json.dumps({"name": name, "arguments": arguments})
    model = scripted_model(
        "<think>", "Run it.", "</think>", "<tool_call>", call[:45], call[45:], "</tool_call>", context=131072
    )
    driver = [sys.executable, Path(__file__).with_name("agent_driver.py"), agent, build_dir, model, tmp_path]
    result = subprocess.run([*offline, *driver], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    posts = [request for request in report["requests"] if request["body"]]
    assert {request["status"] for request in posts} == {200}, result.stderr
    history = json.dumps([request["body"].get("input") or request["body"]["messages"] for request in posts])
    assert "tide-42" in history and ("function_call_output" if agent == "codex" else "tool_result") in history, (
        result.stderr
    )
    assert report["totals"]["cached_tokens"] > 0.4 * report["totals"]["prompt_tokens"]


@pytest.mark.parametrize("key", [[], ["--api-key", "sesame"]])
def test_listening_widely_without_a_key_is_warned_of(offline, on_cpu, recall_model, key):
    command = on_cpu.command("serve", recall_model, "-q", "--host", "0.0.0.0", *key)
    server = subprocess.Popen([*offline, *command], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert "0.0.0.0:8000" in server.stdout.readline()
    server.terminate()
    assert ("anyone who can reach" in server.communicate()[1]) == (not key)


def test_the_manuals_clients(offline, on_cpu, scripted_model, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/clients.md").read_text()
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
