"""/status in headless Chromium, driven through WebDriver."""

import base64
import json
import re
import shutil
import subprocess
import urllib.request

import pytest

from servers import Server, eventually, user

MARKUP = "<img src=x onerror=\"document.title='run'\">"


class Browser:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}/session"
        # Only loopback has a name, so the browser cannot call home.
        flags = [
            "--headless",
            "--no-sandbox",
            "--window-size=1100,900",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]
        self.url += (
            "/" + self.call("", {"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": flags}}}})["sessionId"]
        )

    def call(self, path, body=None, method=None):
        request = urllib.request.Request(self.url + path, body and json.dumps(body).encode(), method=method)
        with urllib.request.urlopen(request, timeout=120) as response:
            return json.load(response)["value"]

    def value(self, expression):
        return self.call("/execute/sync", {"script": "return " + expression, "args": []})

    def text(self, selector):
        return self.value(f"document.querySelector('{selector}')?.innerText ?? ''")

    def type(self, selector, text):
        (element,) = self.call("/element", {"using": "css selector", "value": selector}).values()
        self.call(f"/element/{element}/value", {"text": text + "\ue007"})


@pytest.fixture
def browser():
    if not shutil.which("chromedriver"):
        pytest.skip("chromedriver is not installed")
    driver = subprocess.Popen(["chromedriver", "--port=0"], stdout=subprocess.PIPE, text=True)
    try:
        session = Browser(
            next(found[1] for line in driver.stdout if (found := re.search(r"successfully on port (\d+)", line)))
        )
        yield session
        session.call("", method="DELETE")
    finally:
        driver.terminate()


def test_the_page_asks_for_the_key_shows_requests_and_chats_in_plain_text(browser, on_cpu, scripted_model, tmp_path):
    model = scripted_model("<think>", "Say it back.", "</think>", MARKUP, " and <b>more</b>")
    with Server(
        on_cpu, model, "--api-key", "sesame", "--model-name", MARKUP, "--kvflash", 1024, "--threads", 1
    ) as server:
        browser.call("/url", {"url": server.url + "/status"})
        eventually(lambda: "API key" in browser.text("#problem"))
        browser.type("#key", "sesame")
        eventually(lambda: browser.text("#model") == MARKUP)
        browser.type("#message", MARKUP)
        eventually(lambda: browser.text(".reply") == MARKUP + " and <b>more</b>")
        assert (browser.text(".user"), browser.text(".reasoning")) == (MARKUP, "Say it back.")
        assert browser.value("[document.title, document.images.length]") == ["Tidepool", 0]

        body = {"messages": [user("A long text. " * 2400)], "stream": True}
        with server.open("/v1/chat/completions", body, {"x-api-key": "sesame"}):
            eventually(lambda: browser.value("document.querySelectorAll('.map i').length") > 20)
            assert "31,219" in browser.text("#requests") and "weights" in browser.text("#memory")
            (tmp_path / "status.png").write_bytes(base64.b64decode(browser.call("/screenshot")))
