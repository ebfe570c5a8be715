"""`tidepool launch`, with the real Claude Code and Codex, in a network that has loopback only."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

# It does with its settings what OpenCode's manual says that OpenCode does.
STAND_IN = f"""#!{sys.executable}
import json, os, sys, urllib.request
options = json.loads(os.environ["OPENCODE_CONFIG_CONTENT"])["provider"]["tidepool"]["options"]
key = options["apiKey"]
body = json.dumps({{"messages": [{{"role": "user", "content": "Hi"}}]}}).encode()
def ask(key):
    request = urllib.request.Request(options["baseURL"] + "/chat/completions", body, {{"x-api-key": key}})
    try:
        return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
    except urllib.error.HTTPError as error:
        return error.code
print(json.dumps([sys.argv[1:], ask(key), ask("wrong")]), flush=True)
sys.stdin.readline()
print(ask(key))
sys.exit(7)
"""


@pytest.fixture
def launch(offline, on_cpu, scripted_model, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/opencode").write_text(STAND_IN)
    (tmp_path / "bin/opencode").chmod(0o755)
    model = scripted_model("High", " tide.", context=131072)

    def start(agent, *words):
        command = [*offline, *on_cpu.command("launch", agent, model), "--", *words]
        environment = {"HOME": tmp_path, "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=tmp_path, env=environment, text=True, **pipes)

    return start


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_a_real_agent_answers_and_its_settings_stay_as_they_were(launch, agent, tmp_path):
    if agent == "claude":
        program = Path(pytest.importorskip("claude_agent_sdk").__file__).parent / "_bundled/claude"
        words = ["-p", "Go.", "--tools", "", "--system-prompt", "Be brief.", "--output-format", "json"]
        own, settings = tmp_path / ".claude/settings.json", '{"theme": "dark"}'
    else:
        program = pytest.importorskip("codex_cli_bin").bundled_codex_path()
        words = ["exec", "--skip-git-repo-check", "Go."]
        (tmp_path / "brief.md").write_text("Be brief.")
        own, settings = (
            tmp_path / ".codex/config.toml",
            f'model = "theirs"\nmodel_instructions_file = "{tmp_path}/brief.md"\n',
        )
    (tmp_path / "bin" / agent).symlink_to(program)
    own.parent.mkdir()
    own.write_text(settings)
    process = launch(agent, *words)
    out, errors = process.communicate("", timeout=300)
    if agent == "claude":
        assert json.loads(out)["modelUsage"]["local"]["contextWindow"] == 131072
        out = json.loads(out)["result"]
    assert (process.returncode, out.strip()) == (0, "High tide."), errors
    assert own.read_text() == settings


def test_arguments_the_key_and_the_status_pass_and_ctrl_c_spares_the_server(launch):
    process = launch("opencode", "run", "-m", "$(a b)", "--")
    assert json.loads(process.stdout.readline()) == [["run", "-m", "$(a b)", "--"], "High tide.", 401]
    process.send_signal(signal.SIGINT)
    assert (process.communicate("\n", timeout=120)[0], process.returncode) == ("High tide.\n", 7)


def test_sigterm_reaches_the_agent(launch):
    with launch("opencode") as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(120) == 128 + signal.SIGTERM


def test_a_missing_agent_is_named_before_the_model_is_looked_for(on_cpu, monkeypatch):
    assert "claude, codex or opencode" in on_cpu.refusal("launch", "vim", "absent.gguf")
    monkeypatch.setenv("PATH", "/nonexistent")
    assert "no program 'codex'" in on_cpu.refusal("launch", "codex", "absent.gguf")
