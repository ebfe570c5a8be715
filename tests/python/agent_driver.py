"""agent_driver.py codex|claude brief|defaults BUILD MODEL FOLDER: runs a real coding agent against a server, until it
has sent back what its tool printed. It is meant for a network namespace of its own, and prints the requests that the
agent made. With `defaults` the agent is told only where the server is."""

import http.server
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import claude_agent_sdk
import codex_cli_bin

from programs import Tidepool
from servers import Server

PRINTED = "tide-42"


def codex(url, brief):
    provider = f'model_providers.tidepool={{name="Tidepool", base_url="{url}/v1", wire_api="responses"}}'
    settings = ["-c", provider, "-c", 'model_provider="tidepool"']
    if brief:
        Path("brief.md").write_text("Use the shell.")
        settings += ["-c", 'model_instructions_file="brief.md"', "-m", "scripted", "-s", "danger-full-access"]
    return [codex_cli_bin.bundled_codex_path(), "exec", *settings, "--skip-git-repo-check", "Go."], {}


def claude(url, brief):
    program = Path(claude_agent_sdk.__file__).parent / "_bundled" / "claude"
    settings = ["--tools", "Bash", "--allowedTools", "Bash", "--system-prompt", "Use the shell."] if brief else []
    return [program, "-p", "Go.", *settings], {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "none"}


def main(agent, settings, build, model, folder):
    os.chdir(folder)
    Path("tide.txt").write_text(PRINTED)
    requests, done = [], threading.Event()

    class Recorder(http.server.BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            response = server.open(self.path, body or None, method=self.command)
            self.send_response(response.status)
            self.send_header("Content-Type", response.getheader("Content-Type"))
            self.end_headers()
            self.wfile.writelines(response)
            requests.append({"path": self.path, "status": response.status, "body": json.loads(body or "null")})
            if PRINTED.encode() in body:
                done.set()

        do_GET = do_POST = do_HEAD = relay

    with Server(Tidepool(Path(build), "cpu"), model) as server:
        recorder = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Recorder)
        threading.Thread(target=recorder.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{recorder.server_port}"
        command, environment = {"codex": codex, "claude": claude}[agent](url, settings == "brief")
        environment |= {"HOME": folder, "PATH": os.environ["PATH"]}
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=sys.stderr, start_new_session=True
        )
        # The model makes the same call for ever.
        while not done.wait(0.1) and process.poll() is None:
            pass
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    print(json.dumps({"requests": requests, "log": server.log()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
