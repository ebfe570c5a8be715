"""The real Codex and Claude Code, and whatever else needs a network that has loopback only."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = "echo tide-$((6 * 7))"
CALLS = {"codex": ("exec_command", {"cmd": COMMAND}), "claude": ("Bash", {"command": COMMAND})}


@pytest.fixture(scope="module")
def offline():
    """The start of a command that runs without a network."""
    command = ["unshare", "--map-root-user", "--net"]
    if subprocess.run([*command, "true"], capture_output=True).returncode != 0:
        pytest.skip("this machine allows no network namespace")
    return command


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
