"""A running `tidepool serve`, and scripts for the model that it serves."""

import http.client
import json
import socket
import subprocess
import tempfile
import time

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
HELLO = ("<think>", "Hm", ", a greeting.", "</think>", "red", " gre", "en", " blue ", b"\xf0\x9f", b"\xa6\x91")
HELLO_TEXT, HELLO_THOUGHT = "red green blue 🦑", "Hm, a greeting."
WEATHER_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": WEATHER_SCHEMA}}
CITIES = [{"city": "02134", "days": 2}, {"city": "  Zürich\n  West"}]
TWO_CALLS = {
    "json": (
        *(
            "Looking.",
            "\n",
            "<tool_call>",
            '\n{"name": "weather", ',
            '"arguments": {"city": "02',
            '134", "days": 2}}\n',
        ),
        *(
            "</tool_call>",
            "\n",
            "<tool_call>",
            '\n{"name": "weather", "arguments": {"ci',
            'ty": "  Zürich\\n  West"}}\n',
        ),
        "</tool_call>",
    ),
    "xml": (
        *("Two cities.", "</think>", "\n\nLooking.", "\n", "<tool_call>", "\n<function=weather>\n<parameter=city>\n02"),
        *("134\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n", "</tool_call>", "\n", "<tool_call>"),
        *("\n<function=weather>\n<parameter=city>\n  Zü", "rich\n  West\n</parameter>\n</function>\n", "</tool_call>"),
    ),
}


def user(content):
    return {"role": "user", "content": content}


HI = [user("Hi")]


def eventually(condition):
    """Returns its first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


class Server:
    def __init__(self, programs, model, *flags, **options):
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = programs.command("serve", model, "--port", 0, "--json", *flags)
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=self.errors, text=True, **options)
        line = self.process.stdout.readline()
        assert line, self.log()
        self.port = int(json.loads(line)["url"].rsplit(":")[-1])
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.process.poll() is None:
            self.process.terminate()
            assert self.process.wait(120) == 0, self.log()

    def log(self):
        with open(f"/proc/self/fd/{self.errors.fileno()}", errors="replace") as file:
            return file.read()

    def openai(self, key="none"):
        import openai

        return openai.OpenAI(base_url=self.url + "/v1", api_key=key, max_retries=0, _strict_response_validation=True)

    def anthropic(self, key="none"):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0, _strict_response_validation=True)

    def open(self, path, body=None, headers=None, method=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request(
            method or ("GET" if body is None else "POST"),
            path,
            data,
            {"Content-Type": "application/json", **(headers or {})},
        )
        return connection.getresponse()

    def call(self, *arguments, **options):
        """The status and the JSON."""
        response = self.open(*arguments, **options)
        return response.status, json.load(response)

    def json(self, *arguments, **options):
        status, body = self.call(*arguments, **options)
        assert status == 200, body
        return body

    def chat(self, messages=HI, **fields):
        return self.json(CHAT, {"messages": messages, **fields})

    def events(self, path, body):
        """(name, data) of each event of a stream, as it comes."""
        name = None
        with self.open(path, body | {"stream": True}) as response:
            assert response.status == 200, response.read()
            for line in response:
                field, _, value = line.decode().strip().partition(": ")
                name = value if field == "event" else name
                if field == "data":
                    yield name, value if value == "[DONE]" else json.loads(value)

    def send(self, path, body):
        """A socket on which the request has been sent, and nothing read."""
        data = json.dumps(body).encode()
        client = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        client.sendall(
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
        )
        return client

    def prompt_of(self, messages, **fields):
        return self.json("/detokenize", self.json("/tokenize", {"messages": messages, **fields}))["content"]

    def stats(self):
        return self.json("/v1/stats")

    def settle(self):
        """Waits until no request runs, in the background either."""
        eventually(lambda: all(not self.stats()["requests"] and not time.sleep(0.02) for _ in range(3)))


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def uncached(reply):
    return reply["usage"]["prompt_tokens"] - cached(reply)


def content(reply):
    return reply["choices"][0]["message"]["content"]
