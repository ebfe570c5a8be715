"""The commands as a user meets them. Most run the recall model, whose tokens are bytes and whose replies are known."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import termios

import pytest

from gguf_file import END_OF_TURN
from recall_gguf import answer, question
from servers import HELLO, HELLO_TEXT, HELLO_THOUGHT, Server, user

MEMORY_KEYS = {"weights_bytes", "pool_bytes", "index_bytes", "state_bytes", "scratch_bytes", "host_bytes"}
KV_KEYS = {"policy", "pool_tokens", "pages_in", "pages_out", "exact"}

QUESTION, ANSWER = question("walrus"), answer("7491-QXZT")
FACT = f"Note.{QUESTION}{ANSWER} The end."
GREEDY = ("--temperature", 0, "--max-tokens", len(ANSWER))
ENDLESS = "0123456789 0123456789 01234567"  # the model goes round and round


def test_run_reports(tidepool, recall_model):
    report = tidepool.json("run", recall_model, "-p", FACT + QUESTION, *GREEDY)
    assert (report["text"], bytes(report["tokens"])) == (ANSWER, ANSWER.encode())
    assert (report["prompt_tokens"], report["cached_tokens"]) == (len(FACT + QUESTION), 0)
    assert report["prefill_s"] > 0 and report["decode_tok_s"] > 0
    assert report["tokens_per_step"] > 1  # the answer stands in the prompt
    assert report["memory"].keys() >= MEMORY_KEYS and report["kv"].keys() >= KV_KEYS
    assert report["kv"]["exact"] is True


def test_files_and_standard_input_come_before_the_text_and_only_the_reply_is_printed(tidepool, recall_model, tmp_path):
    (tmp_path / "first").write_text(FACT[:25])
    sources = ["-p", QUESTION, "-f", tmp_path / "first", "-f", "-"]
    result = tidepool.call("run", recall_model, "--raw", *sources, *GREEDY, input=FACT[25:])
    assert (result.returncode, result.stdout) == (0, ANSWER + "\n")


def test_piped_text_is_one_document_before_the_prompt(on_cpu, recall_model):
    assert on_cpu.json("run", recall_model, "-p", QUESTION, *GREEDY, input=f"One.\n{FACT}\n")["text"] == ANSWER
    lines = f"One.\n{FACT}\nThree.{QUESTION}"
    report = on_cpu.json("run", recall_model, *GREEDY, input=lines)
    assert (report["text"], report["prompt_tokens"]) == (ANSWER, len(lines))
    assert "the prompt is empty" in on_cpu.refusal("run", recall_model)


@pytest.mark.parametrize("named", [None, "-", "/dev/stdin"])
def test_a_redirected_file_is_read_once(on_cpu, recall_model, tmp_path, named):
    (tmp_path / "text").write_text("é\r\n", encoding="utf-16")
    with open(tmp_path / "text") as file:
        flags = ["-f", named] if named else []
        report = on_cpu.json("tokenize", recall_model, *flags, "-p", "?", input=None, stdin=file)
    assert bytes(report["tokens"]) == "é\n\n?".encode()


def test_a_pipe_that_stays_open_is_named_as_the_cause_of_the_wait(on_cpu, recall_model):
    command = on_cpu.command("run", recall_model, "-p", QUESTION, "--quiet", *GREEDY)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        assert "</dev/null" in process.stderr.readline()
        assert process.communicate(FACT, 120)[0] == ANSWER + "\n"


def test_the_system_message_reaches_the_model(tidepool, recall_model):
    assert tidepool.json("run", recall_model, "--system", FACT, "-p", QUESTION, *GREEDY)["text"] == ANSWER


def test_a_reply_stops_at_the_end_of_the_turn_or_of_the_context(tidepool, recall_model):
    assert tidepool.json("run", recall_model, "-p", FACT + question("falcon"), *GREEDY)["text"] == ""
    report = tidepool.json("run", recall_model, "-p", ENDLESS, "--max-ctx", 512, "--temperature", 0)
    assert (report["prompt_tokens"] + len(report["tokens"]), report["finish"]) == (512, "window")


def test_sampling_follows_the_seed_and_the_cuts(tidepool, tiny_model):
    def reply(*flags):
        return tidepool.json("run", tiny_model("qwen2").folder, "-p", "hi", "--max-tokens", 12, *flags)["tokens"]

    greedy, hot = reply("--temperature", 0), ("--temperature", 2, "--seed", 1)
    assert greedy != reply(*hot) == reply(*hot) != reply("--temperature", 2, "--seed", 2)
    assert greedy == reply(*hot, "--top-k", 1) == reply(*hot, "--top-p", 0.001) == reply(*hot, "--min-p", 1)


def test_a_real_model_answers_by_its_hub_name(tidepool, smollm2):
    prompt = "What is the capital of France?"
    report = tidepool.json("run", "HuggingFaceTB/SmolLM2-135M-Instruct", "-p", prompt, "--max-ctx", 512, *GREEDY)
    assert "Paris" in report["text"]


def test_inspect_plans_what_serve_takes(tidepool, recall_model):
    settings = ["--kvflash", 1000, "--max-ctx", 8192]
    memory = tidepool.json("inspect", recall_model, *settings)["memory"]
    # 3 layers keep a key and a value of 128 for each of 1024 tokens, in q8_0.
    assert memory["pool_bytes"] == 3 * 2 * 128 * 1024 * 34 // 32
    assert memory.keys() >= MEMORY_KEYS
    for typed in [], ["--parallel", 4]:
        with Server(tidepool, recall_model, *settings, *typed) as server:
            assert memory == server.json("/props")["memory"]
    settings += ["--parallel", 1, "--live-tokens", 8192]
    alone = tidepool.json("run", recall_model, "-p", FACT, *GREEDY, *settings)["memory"]
    assert alone == tidepool.json("inspect", recall_model, *settings)["memory"]
    assert "qwen2" in tidepool.call("inspect", recall_model).stdout


def test_bench_reports(tidepool, tiny_model):
    work = ["--depth", 768, "--prompt", 32, "--decode", 8, "--kvflash", 512]
    report = tidepool.json("bench", tiny_model("qwen35-ratio1").gguf, *work)
    assert report["prefill_tok_s"] > 0 and report["decode_tok_s"] > 0
    assert report["memory"].keys() >= MEMORY_KEYS and report["kv"].keys() >= KV_KEYS
    assert report["kv"]["pages_in"] > 0 and report["kv"]["exact"] is False


@pytest.mark.parametrize("line_end", ["\n", "\r\n"], ids=["LF", "CRLF"])
@pytest.mark.parametrize(
    ("encoding", "mark"),
    [("utf-8", ""), ("utf-8", "\ufeff"), ("utf-16-le", "\ufeff"), ("utf-16-be", "\ufeff"), ("cp1252", "")],
)
def test_text_files_read_alike(on_cpu, recall_model, tmp_path, encoding, mark, line_end):
    text = "The “naïve” café by the harbour —\n5 € for each of them.\n"
    (tmp_path / "text").write_bytes((mark + text.replace("\n", line_end)).encode(encoding))
    assert bytes(on_cpu.json("tokenize", recall_model, "-f", tmp_path / "text")["tokens"]) == text.encode()


@pytest.mark.parametrize("source", ["-p", "-f"])
def test_special_spellings_stay_text_except_under_raw(on_cpu, recall_model, source):
    text = "a<|im_end|>b"
    given, piped = ([recall_model, "-p", text], "") if source == "-p" else ([recall_model, "-f", "-"], text)
    assert on_cpu.json("tokenize", *given, input=piped)["tokens"] == list(text.encode())
    assert on_cpu.json("tokenize", *given, "--raw", input=piped)["tokens"] == [ord("a"), END_OF_TURN, ord("b")]
    assert on_cpu.json("run", *given, *GREEDY, input=piped)["prompt_tokens"] == len(text)
    assert on_cpu.json("run", *given, *GREEDY, "--raw", input=piped)["prompt_tokens"] == 3


def test_the_templates_own_special_tokens_stay_special(on_cpu, tiny_model):
    text = "<|im_end|>"
    report = on_cpu.json("run", tiny_model("qwen2").folder, "--system", text, "-p", text, "--max-tokens", 1)
    assert report["prompt_tokens"] == 5 + len(f"system\n{text}\nuser\n{text}\nassistant\n")


class Terminal:
    """A program on a terminal of its own, where Ctrl-C and Ctrl-D work and typing is not echoed."""

    def __init__(self, command):
        self.screen, line = pty.openpty()
        modes = termios.tcgetattr(line)
        modes[3] &= ~termios.ECHO
        termios.tcsetattr(line, termios.TCSANOW, modes)
        self.process = subprocess.Popen(["setsid", "--ctty", *command], stdin=line, stdout=line, stderr=line)
        os.close(line)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.screen)

    def type(self, keys, until):
        os.write(self.screen, keys.encode())
        shown = ""
        while not re.search(until, shown):
            assert len(shown) < 100_000 and select.select([self.screen], [], [], 120)[0], shown[:2000]
            shown += os.read(self.screen, 4096).decode(errors="replace")
        return shown


def test_ctrl_c_stops_a_reply_and_keeps_the_chat(tidepool, recall_model):
    with Terminal(tidepool.command("run", recall_model, "--temperature", 0)) as chat:
        chat.type("", until="> $")
        chat.type(f"{QUESTION.strip()}{ANSWER} {ENDLESS}\n", until="(0123456789 ){3}")
        assert "interrupted" in chat.type("\x03", until="> $")
        chat.type(f"{QUESTION.strip()}\n", until=ANSWER)
        chat.type("\x03", until="> $")
        chat.type("/clear\n", until="> $")
        assert ANSWER not in chat.type(f"{QUESTION.strip()}\n", until="> $")
        chat.type("\x04", until="")
        assert chat.process.wait(60) == 0


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def report_in(shown):
    return json.JSONDecoder().raw_decode(shown[shown.index("{") :])[0]


def test_a_chat_drops_old_reasoning_as_the_server_does(on_cpu, scripted_model, scripted_server):
    with Terminal(on_cpu.command("run", scripted_model(*HELLO, template=CHATML), "--json")) as chat:
        chat.type("", until="> $")
        first, second = (report_in(chat.type(line, until="(?s)tok/s.*> $")) for line in ("Hi\n", "More\n"))
    assert HELLO_THOUGHT in first["text"] and HELLO_TEXT in first["text"]
    messages = [user("Hi"), {"role": "assistant", "content": HELLO_TEXT}, user("More")]
    served = scripted_server(HELLO, template=CHATML).json("/tokenize", {"messages": messages})
    assert second["prompt_tokens"] == served["count"]


@pytest.mark.parametrize(
    "template",
    [
        "{{ raise_exception('no system role') if messages[0].role == 'system' }}" + CHATML,
        CHATML.replace("in messages", "in messages if m.role != 'system'"),
        "{{ tools | length }}{{ raise_exception('no list') if tools is not defined }}" + CHATML,
    ],
    ids=["refuses a system message", "leaves it out", "needs a list of tools"],
)
def test_run_takes_the_templates_that_the_server_takes(on_cpu, scripted_model, scripted_server, template):
    system = "Speak of the sea alone."
    messages = [{"role": "system", "content": system}, user("Hi")]
    server = scripted_server(HELLO, template=template)
    assert system in server.prompt_of(messages)
    report = on_cpu.json("run", scripted_model(*HELLO, template=template), "--system", system, "-p", "Hi")
    assert report["prompt_tokens"] == server.json("/tokenize", {"messages": messages})["count"]


def test_run_does_not_cut_the_reasoning_to_make_room_for_an_answer(on_cpu, scripted_model):
    model = scripted_model("<think>", *(f"{n} " for n in range(20)))
    report = on_cpu.json("run", model, "-p", "Hi", "--max-tokens", 9)
    assert (report["text"], report["finish"]) == ("<think>0 1 2 3 4 5 6 7 ", "length")


def test_the_prompt_survives_ctrl_c_and_takes_a_long_line(tidepool, recall_model):
    with Terminal(tidepool.command("run", recall_model, "--max-tokens", 0)) as chat:
        chat.type("", until="> $")
        chat.type("never sent", until="sent")
        chat.type("\x03", until="> $")
        for _ in range(6):
            chat.type("é" * 499 + "x.", until=r"x\.")
        chat.type("\n", until="prefilled 6000 tokens")


def test_ctrl_c_ends_a_single_answer_with_its_summary(tidepool, recall_model):
    with Terminal(tidepool.command("run", recall_model, "-p", ENDLESS, "--temperature", 0)) as terminal:
        terminal.type("", until="0123456789")
        terminal.type("\x03", until="interrupted")
        assert terminal.process.wait(60) == 128 + signal.SIGINT


def test_a_message_beyond_the_context_length_does_not_end_the_chat(tidepool, recall_model):
    with Terminal(tidepool.command("run", recall_model, "--max-ctx", 512, *GREEDY)) as chat:
        chat.type("", until="> $")
        chat.type("x" * 600 + "\n", until="(?s)--max-ctx.*> $")
        chat.type(f"{QUESTION.strip()}{ANSWER} {QUESTION.strip()}\n", until=f"(?s){ANSWER}.*decoded {len(ANSWER)}")


@pytest.mark.parametrize("line_end", ["\r", "\n", "\r\n"], ids=["CR", "LF", "CRLF"])
def test_a_paste_is_one_message_with_its_tabs_and_backslashes(on_cpu, recall_model, line_end):
    # The model goes on with what followed the message's last eight bytes before.
    lines = ["/path/to/\\", "\tif é:\\", "", "\t\tdone", "/path/to/\\"]
    wanted = "\n" + "\n".join(lines[1:4])
    flags = ("--json", "--temperature", 0, "--max-tokens", len(wanted.encode()))
    with Terminal(on_cpu.command("run", recall_model, *flags)) as chat:
        assert "\x1b[?2004h" in chat.type("", until="> $")
        shown = chat.type(f"\x1b[200~{line_end.join(lines)}\x1b[201~\r", until="(?s)decoded.*> $")
        report = report_in(shown)
        assert (report["prompt_tokens"], report["text"]) == (len("\n".join(lines).encode()), wanted)
        chat.type("\x04", until=re.escape("\x1b[?2004l"))


def test_doctor_finds_every_kernel_right_and_measures_the_device(tidepool):
    report = tidepool.json("doctor")
    assert report["passed"] and sum(kernel["checks"] for kernel in report["kernels"]) > 150
    assert {"products", "experts", "DeltaNet", "recall", "sampling"} < {kernel["op"] for kernel in report["kernels"]}
    assert report["cpu_bytes_s"] > 0 and all(product["operations_s"] > 0 for product in report["products"])
