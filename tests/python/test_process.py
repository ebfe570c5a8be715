"""A server whose surroundings change: its model's file, and its standard streams."""

import fcntl
import json
import os
import shutil
import socket
import subprocess
import urllib.request

import pytest

import stored_caches
from servers import HELLO, HELLO_TEXT, HI, Server, content, eventually

PROMPT = {"prompt": stored_caches.text("paged"), "max_tokens": 12, "temperature": 0}


@pytest.fixture
def model(tmp_path):
    """The file that is served. It has a copy beside it."""
    return shutil.copy(stored_caches.write_model("hybrid", tmp_path), tmp_path / "served.gguf")


def retuned(data):
    """The same header and size, and other weights."""
    return data[:-200_000] + bytes(byte ^ 0x80 if i % 2 else byte for i, byte in enumerate(data[-200_000:]))


@pytest.mark.parametrize("change", [retuned, lambda data: data[:10_000]], ids=["overwritten", "truncated"])
def test_a_model_changed_under_a_server_ends_it_and_spoils_no_cache(on_cpu, model, tmp_path, change):
    cache = ("--kv-cache-dir", tmp_path / "cache")
    with Server(on_cpu, model, *cache) as server:
        server.json("/v1/completions", PROMPT | {"prompt": "Hello"})
        model.write_bytes(change(model.read_bytes()))
        status, body = server.call("/v1/completions", PROMPT)
        assert status == 500 and "was changed" in body["error"]["message"]
        assert server.process.wait(120) == 1 and "served.gguf was changed" in server.log()
    with Server(on_cpu, tmp_path / "hybrid.gguf", *cache) as server:
        assert server.json("/v1/completions", PROMPT)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_a_model_may_be_replaced_by_renaming_or_deleted(tidepool, model, tmp_path):
    with Server(tidepool, model) as server:
        wanted = server.json("/v1/completions", PROMPT)["choices"]
        (tmp_path / "new").write_bytes(retuned(model.read_bytes()))
        model.chmod(0o600)
        (tmp_path / "new").replace(model)
        assert server.json("/v1/completions", PROMPT | {"cache_prompt": False})["choices"] == wanted
        model.unlink()
        assert server.json("/v1/completions", PROMPT | {"cache_prompt": False})["choices"] == wanted


def test_a_cuda_device_has_its_own_copy_of_the_weights(gpu, on_cpu, model):
    with Server(on_cpu, model, "--device", gpu) as server:
        wanted = server.json("/v1/completions", PROMPT)["choices"]
        model.write_bytes(b"")
        assert server.json("/v1/completions", PROMPT | {"cache_prompt": False})["choices"] == wanted


def test_closed_standard_streams_are_not_given_to_sockets(on_cpu, scripted_model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = on_cpu.command("serve", scripted_model(*HELLO), "--port", port)
    process = subprocess.Popen(["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *command])

    def reply():
        assert process.poll() is None
        body = json.dumps({"messages": HI}).encode()
        headers = {"Content-Type": "application/json"}
        try:
            request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/chat/completions", body, headers)
            return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120))
        except OSError:
            return None

    try:
        assert content(eventually(reply)) == HELLO_TEXT
        assert [os.readlink(f"/proc/{process.pid}/fd/{number}") for number in range(3)] == ["/dev/null"] * 3
    finally:
        process.terminate()
    assert process.wait(120) == 0


@pytest.mark.parametrize("reader", ["gone", "asleep", "woken"])
def test_a_server_outlives_the_reader_of_its_log(on_cpu, scripted_model, reader):
    model = scripted_model(*HELLO)
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)
    with (
        open(reading, "rb", buffering=0) as log,
        Server(on_cpu, model, preexec_fn=lambda: os.dup2(writing, 2)) as server,
    ):
        os.close(writing)
        if reader == "gone":
            log.close()
        for _ in range(80):
            assert content(server.chat()) == HELLO_TEXT
        if reader == "woken":
            log.read(4096)
            server.chat()
            assert b"lines were dropped" in log.read(4096)
