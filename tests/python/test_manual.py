"""The manual against the program, and its figures against the benchmarks' results."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
LLAMA_BENCH = Path(os.environ.get("TIDEPOOL_LLAMA_CPP", ROOT / ".llama.cpp")).resolve() / "bin/llama-bench"
COMMANDS = "run serve launch inspect tokenize compress bench eval cache doctor".split()


def script(name, *arguments):
    command = [sys.executable, ROOT / "bench" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def helps(build_dir):
    return {name: subprocess.check_output([build_dir / "tidepool", name, "--help"], text=True) for name in COMMANDS}


@pytest.fixture
def project(tmp_path):
    """A copy of all that figures.py reads and writes."""
    for folder in ("docs", "bench/results"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


def test_links_and_paths_lead_somewhere():
    for page in PAGES:
        text = page.read_text()
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"
        for path in re.findall(r"`((?:src|tests|tools|bench|scripts|packaging)/[\w./-]+)", text):
            assert (ROOT / path).exists(), f"{page.name}: {path}"


def test_examples_give_each_command_only_its_own_flags(helps):
    for page in set(PAGES) - {ROOT / "docs/moving-over.md"}:  # which shows other programs' flags
        text = page.read_text().replace("\\\n", " ")
        for name, rest in re.findall(rf"tidepool ({'|'.join(COMMANDS)}) ([^`\n#|]*)", text):
            assert flags_in(rest.split(" -- ")[0]) <= flags_in(helps[name]), f"{page.name}: {name} {rest}"


def test_the_reference_has_every_flag(helps):
    documented = flags_in(" ".join(page.read_text() for page in ROOT.glob("docs/*.md")))
    assert flags_in(" ".join(helps.values())) - documented == set()


def test_the_figures_are_those_of_the_results():
    result = script("figures.py", "--check")
    assert result.returncode == 0, result.stderr
    shown = re.findall(r"<!-- results: (.*) -->", (ROOT / "docs/figures.md").read_text())
    assert sorted(" ".join(shown).split()) == sorted(path.stem for path in ROOT.glob("bench/results/*.json"))


def test_no_row_of_a_result_is_lost_in_its_table():
    for name, table in re.findall(
        r"<!-- results: (\S+) -->(.*?)<!-- end", (ROOT / "docs/figures.md").read_text(), re.S
    ):
        rows = json.loads((ROOT / f"bench/results/{name}.json").read_text())["rows"]
        assert table.count("\n|") == 2 + len(rows), name


def test_a_new_result_makes_the_figures_stale_until_they_are_written(project):
    path = project / "bench/results/long-context.json"
    report = json.loads(path.read_text())
    report["rows"][-1]["`--gpu-memory 22G`"] = 7654.3
    path.write_text(json.dumps(report))
    checked = script("figures.py", "--root", project, "--check")
    assert checked.returncode == 1 and "docs/figures.md, README.md, docs/speed.svg" in checked.stderr
    assert script("figures.py", "--root", project).returncode == 0
    assert script("figures.py", "--root", project, "--check").returncode == 0
    assert all("7,654" in (project / page).read_text() for page in ("README.md", "docs/figures.md"))


def test_one_command_measures_the_headline_speeds(build_dir, tmp_path):
    sizes = "--shapes qwen3.5-0.8b --layers 4 --context 640 --pool 512 --budget 256".split()
    sizes += "--prompt 8 --decode 2 --repetitions 1".split()
    outputs = ["--save", tmp_path, "--commit", "abc1234", "--plot", tmp_path / "speed.svg"]
    result = script("speed_table.py", "--tidepool", build_dir / "tidepool", *sizes, *outputs)
    assert result.returncode == 0, result.stderr
    reports = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    assert reports.keys() == {"short-context", "long-context", "long-context-pool"}
    for report in reports.values():
        assert report["commit"] == "abc1234" and "random weights" in report["model"]
        assert "--context 640" in report["command"] and "--save" not in report["command"]
    assert reports["short-context"]["rows"][0]["Prefill, tok/s"] > 0
    assert [len(row) for row in reports["long-context"]["rows"]] == [5] * 4
    assert reports["long-context-pool"]["rows"][1]["Pool, tokens"] == 512
    assert "--kvflash 512" in (tmp_path / "speed.svg").read_text()


def test_one_command_measures_quality_and_adds_up_its_rounds(build_dir, recall_model, tmp_path):
    inputs = [recall_model, "--scorer", recall_model, "-f", "/usr/share/common-licenses/GPL-3"]
    dice = random.Random(1)
    (tmp_path / "code").write_text("".join(f"{dice.getrandbits(96):x} {dice.getrandbits(96):x}\n" for _ in range(99)))
    sizes = ["--code", tmp_path / "code", *"--only quoting --length 1536 --shares 3 6 --rounds 2".split()]
    result = script("quality.py", *inputs, *sizes, "--tidepool", build_dir / "tidepool", "--save", tmp_path)
    assert result.returncode == 0, result.stderr
    rows = json.loads((tmp_path / "quoting.json").read_text())["rows"]
    assert [row["Setting"] for row in rows[1:]] == ["1/3", "1/6", "1/3, two bits", "1/6, two bits"]
    assert rows[0]["Solved with full attention"] > 20 and rows[0]["Kept, %"] == 100
    assert re.fullmatch(r"[89]\d to 100", rows[0]["Interval, %"])


@pytest.mark.skipif(not LLAMA_BENCH.exists(), reason="no llama.cpp; `make test` installs it if micromamba is there")
def test_one_command_compares_each_kind_of_work_with_the_peer(build_dir, tmp_path):
    sizes = "--models qwen3-0.6b:q8_0 --layers 1 --prompts 8 16 --streams 1 2 --decode 16 --repetitions 1".split()
    parts = ["--only", "prompts", "streams", "cli", "--tidepool", build_dir / "tidepool"]
    result = script("width.py", LLAMA_BENCH, *sizes, *parts, "--save", tmp_path)
    assert result.returncode == 0, result.stderr
    rows = json.loads((tmp_path / "width.json").read_text())["rows"]
    ratios = [row["Tidepool, tok/s"] / row["llama.cpp, tok/s"] for row in rows]
    assert len(rows) == 6 and ratios == sorted(row["Ratio"] for row in rows)
