"""The prefix cache as clients meet it, and the disk tier under mistreatment."""

import json
import resource
import shutil
import stat
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from recall_gguf import answer, haystack, make_facts, question
from servers import HELLO, HI, TWO_CALLS, WEATHER, Server, cached, content, eventually, uncached, user

FACTS = make_facts(3)
DOCUMENT = haystack(3000, FACTS, [0.1, 0.5, 0.9])
COMMON = 3008  # the whole chunks of the document and of the words that all questions begin with
PAGED = ("--kvflash", 512, "--max-ctx", 4096, "--temperature", 0)
SYSTEM = {"role": "system", "content": "Mind the rules. " * 80}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """A small random model with recurrent layers, in which a token is a byte."""
    path = tmp_path_factory.mktemp("hybrid") / "hybrid.gguf"
    tool = Path(__file__).parents[2] / "tools" / "synth_gguf.py"
    subprocess.run([sys.executable, tool, "qwen3.5-0.8b", path, "--layers", "4"], check=True)
    yield path
    path.unlink()


def test_agent_habits_cost_little_more_than_the_new_text(scripted_server):
    server = scripted_server(TWO_CALLS["xml"], "--kvflash", 512, template="xml")
    messages = [SYSTEM, *HI]
    for turn in range(4):
        reply = server.chat(messages, tools=[WEATHER])
        assert turn < 2 or uncached(reply) < 330, turn
        message = reply["choices"][0]["message"]
        del message["reasoning_content"]
        for call in message["tool_calls"]:
            call["function"]["arguments"] = json.dumps(json.loads(call["function"]["arguments"]), indent=4)
        messages += [message, *({"role": "tool", "content": f"{turn}" * 100} for _ in range(2))]
        messages.append({"role": "system", "content": "A reminder."})
        server.chat([user(f"A title for {turn}")])
        server.settle()
    assert cached(server.chat([SYSTEM, user("A sub-agent's task")], tools=[WEATHER])) > len(SYSTEM["content"])
    assert cached(server.chat(messages, tools=[WEATHER], cache_salt="other")) == 0


def test_a_hybrid_model_resumes_after_a_turn_an_edit_and_a_restart(tidepool, hybrid, tmp_path):
    letters = {"logit_bias": dict.fromkeys(range(97, 110), 100), "max_tokens": 20, "temperature": 0}
    flags = (*PAGED, "--kv-cache-dir", tmp_path)
    with Server(tidepool, hybrid, *flags) as server:
        first = [user("One. " * 120)]
        second = [*first, server.chat(first, **letters)["choices"][0]["message"], user("Two. " * 60)]
        server.settle()
        reply = server.chat(second, **letters)
        assert uncached(reply) < 330 and not reply["kv"]["exact"]
        edited = [*second[:2], user("Three.")]
        warm, cold = (server.chat(edited, cache_prompt=use, **letters) for use in (True, False))
        assert uncached(warm) < 40 and cached(cold) == 0
        assert tidepool.on_gpu or content(warm) == content(cold)
    with Server(tidepool, hybrid, *flags) as server:
        again = server.chat(second, **letters)
        assert uncached(again) < 20
        assert tidepool.on_gpu or content(again) == content(reply)


def test_tiny_hybrid_chats_leave_no_states_on_the_disk(on_cpu, hybrid, tmp_path):
    with Server(on_cpu, hybrid, *PAGED, "--kv-cache-dir", tmp_path) as server:
        server.chat([user("Hello there")], max_tokens=1)
    assert list(tmp_path.rglob("*.chunk")) and not list(tmp_path.rglob("*.state"))


def test_a_hybrid_model_resumes_after_each_file(on_cpu, hybrid, tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(f"File {name}. " * 40)

    def run(files, text, *flags):
        named = [word for name in files for word in ("-f", tmp_path / name)]
        return on_cpu.call(
            "run",
            hybrid,
            *named,
            "-p",
            text,
            "--max-tokens",
            1,
            "--json",
            *PAGED,
            "--kv-cache-dir",
            tmp_path / "kv",
            *flags,
        )

    assert "exact prefixes only" in run("ab", "Why?", "--recompute-strategy", "cacheblend").stderr
    assert json.loads(run("ab", "How?").stdout)["cached_tokens"] > 630
    assert 315 < json.loads(run("ac", "How?").stdout)["cached_tokens"] < 330


def test_warmed_text_is_found_as_a_prefix_or_if_asked_anywhere(on_cpu, scripted_model, tmp_path):
    text, model = DOCUMENT[:1000], scripted_model(*HELLO)
    (tmp_path / "text").write_text(text, encoding="utf-16")
    with Server(on_cpu, model, "--warm", f"@{tmp_path / 'text'}") as server:
        assert cached(server.chat([{"role": "system", "content": text}, *HI])) >= 1000
        assert cached(server.chat([user("Read: " + text)])) < 10
        server.json("/v1/warm", {"messages": [user(text)]})
        assert uncached(server.chat([user(text)])) == 1
    with Server(on_cpu, model, "--recompute-strategy", "selective") as server:
        assert server.json("/v1/warm", {"text": text})["prompt_tokens"] == 1000
        reply = server.chat([user("Read: " + text)])
        assert reply["kv"]["moved_tokens"] == cached(reply) > 950 and not reply["kv"]["exact"]


def test_facts_are_recalled_from_reordered_documents(tidepool, recall_model):
    documents = [haystack(700, {name: code}, [0.5], seed=seed) for seed, (name, code) in enumerate(FACTS.items())]
    with Server(tidepool, recall_model, *PAGED, "--recompute-strategy", "cacheblend") as server:
        server.json("/v1/warm", {"prompt": "".join(documents)})
        name, code = next(iter(FACTS.items()))
        body = {"prompt": "".join(documents[::-1]) + question(name), "max_tokens": len(answer(code))}
        reply = server.json("/v1/completions", body)
        assert reply["choices"][0]["text"] == answer(code) and reply["kv"]["moved_tokens"] > 1600


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_a_prompt_of_moved_text_is_prefilled_exactly_in_idle_time(on_cpu, scripted_model, route):
    text = "Read: " + DOCUMENT[:1000]
    body = {"messages": [user(text)]} if "chat" in route else {"prompt": text, "max_tokens": 4}
    with Server(on_cpu, scripted_model(*HELLO), "--recompute-strategy", "selective") as server:
        server.json("/v1/warm", {"text": DOCUMENT[:1000]})
        assert server.json(route, body)["kv"]["moved_tokens"] > 950
        server.settle()
        again = server.json(route, body)
        assert again["kv"]["exact"] and cached(again) > 1000


class Disk:
    def __init__(self, programs, model, folder):
        self.programs, self.model, self.folder = programs, model, folder

    def arguments(self, fact=0, text=DOCUMENT):
        name = list(FACTS)[fact]
        limit = ("--max-tokens", len(answer(FACTS[name])))
        return (
            "run",
            self.model,
            "--raw",
            "-q",
            "--json",
            "-p",
            text + question(name),
            *limit,
            *PAGED,
            "--kv-cache-dir",
            self.folder,
        )

    def ask(self, fact=0, *flags, text=DOCUMENT, **options):
        """The cached tokens and the warnings of a run that must answer rightly."""
        result = self.programs.call(*self.arguments(fact, text), *flags, **options)
        assert result.returncode == 0, result.stderr
        report = json.loads(result.stdout)
        assert report["text"] == answer(list(FACTS.values())[fact])
        return report["cached_tokens"], result.stderr.splitlines()

    def entries(self):
        files = [path for path in self.folder.rglob("*") if path.is_file() and path.read_bytes()[:8] == b"TIDEPOOL"]
        return sorted(files, key=lambda path: struct.unpack_from("<Q", path.read_bytes(), 80))

    def manage(self, action):
        result = subprocess.run(
            [self.programs.build_dir / "tidepool", "cache", action, self.folder, "--json"], capture_output=True
        )
        return result.returncode, json.loads(result.stdout)


@pytest.fixture
def disk(on_cpu, recall_model, tmp_path):
    return Disk(on_cpu, recall_model, tmp_path / "cache")


def test_a_second_question_in_a_new_process_skips_the_prefill(tidepool, recall_model, tmp_path):
    disk = Disk(tidepool, recall_model, tmp_path)
    assert disk.ask(0) == (0, [])
    assert disk.ask(1) == (COMMON, [])
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in tmp_path.rglob("*"))
    assert disk.ask(1, "--cache-type-v", "q4_0") == (0, [])


@pytest.mark.parametrize(
    ("harm", "word"),
    [
        (lambda data: data[:500] + bytes([data[500] ^ 1]) + data[501:], "damaged"),
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: data[:8] + struct.pack("<I", 99) + data[12:], "newer version"),
    ],
    ids=["flipped", "truncated", "newer"],
)
def test_a_bad_entry_is_skipped_with_one_warning(disk, harm, word):
    disk.ask()
    for path in disk.entries()[10:13]:
        path.write_bytes(harm(path.read_bytes()))
    status, report = disk.manage("verify")
    assert (status, len(report["damaged"]), report["newer"]) == ((1, 3, 0) if word == "damaged" else (0, 0, 3))
    reused, warnings = disk.ask(1)
    assert reused == 640 and len(warnings) == 1 and word in warnings[0]
    assert word != "damaged" or disk.ask(2) == (COMMON, [])


def test_a_full_or_unwritable_disk_costs_one_warning(disk):
    reused, warnings = disk.ask(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)))
    assert (reused, len(warnings), disk.entries()) == (0, 1, [])
    disk.folder = Path("/proc/no-such-cache")
    assert len(disk.ask()[1]) == 1


def test_a_killed_writer_and_two_at_once_leave_a_sound_cache(disk):
    killed = subprocess.Popen(disk.programs.command(*disk.arguments()), stdout=subprocess.DEVNULL)
    eventually(lambda: any(path.is_file() for path in disk.folder.rglob("*")))
    killed.kill()
    killed.wait()
    both = [subprocess.Popen(disk.programs.command(*disk.arguments(i)), stdout=subprocess.DEVNULL) for i in (1, 2)]
    assert [process.wait() for process in both] == [0, 0]
    assert disk.manage("verify")[0] == 0
    assert disk.ask(1)[0] > 3000


def test_the_budget_holds_and_clear_takes_only_our_own(disk):
    disk.ask()
    budget = sum(path.stat().st_size for path in disk.entries()) * 3 // 2
    other = "Another. " + DOCUMENT
    disk.ask(0, "--kv-cache-budget", budget, text=other)
    assert disk.manage("list")[1]["bytes"] <= budget
    assert disk.ask(1, text=other)[0] >= 2944

    theirs = [disk.folder / "notes.txt", disk.entries()[0].parent / "notes.txt"]
    for path in theirs:
        path.write_text("mine")
    assert disk.manage("clear")[1]["chunks"] > 0
    assert disk.entries() == [] and all(path.exists() for path in theirs)


def test_files_of_format_1_still_open(on_cpu, recall_model, tmp_path):
    disk = Disk(on_cpu, recall_model, tmp_path / "cache")
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "disk-cache-v1" / "recall", disk.folder)
    assert disk.manage("verify")[1]["chunks"] == 1
    text = question("walrus") + answer("123456")
    report = on_cpu.json(
        "run",
        recall_model,
        "--raw",
        "-p",
        text + question("walrus"),
        "--max-tokens",
        7,
        *PAGED,
        "--kv-cache-dir",
        disk.folder,
    )
    assert (report["cached_tokens"], report["text"]) == (len(text), "123456;")
