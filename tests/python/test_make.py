"""What `make run` answers, and what it passes to the program, seen by a stand-in that prints its arguments."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def make_run(tmp_path):
    program = tmp_path / "tidepool"
    program.write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"\n")
    program.chmod(0o755)

    def run(*variables):
        command = ["make", "--assume-old=build", "run", f"BUILD={tmp_path}", *variables]
        environment = {"PATH": "/usr/bin:/bin", "HOME": "/home/me", "PROMPT": "a shell's own"}
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True)
        return result.stdout.split("\0")[:-1]

    return run


def test_the_default_asks_about_a_document_from_a_small_pool(make_run):
    command, model, _, document, _, question, *flags = make_run()
    assert (command, flags) == ("run", ["--kvflash", "1024", "--temperature", "0"])
    assert "/" in model and question != "a shell's own"
    assert document == "/usr/share/common-licenses/Apache-2.0"


def test_the_demonstration_quotes_a_passage_that_has_left_the_pool(build_dir, smollm2):  # skipped without the hub
    command = ["make", "--no-print-directory", "--assume-old=build", "run", f"BUILD={build_dir}"]
    environment = {name: value for name, value in os.environ.items() if name != "MAKEFLAGS"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True)
    passage = (
        "ownership of fifty percent (50%) or more of the outstanding shares, or (iii) beneficial ownership of such"
    )
    assert result.stdout == f'"{passage} entity."\n'
    assert passage in " ".join(Path("/usr/share/common-licenses/Apache-2.0").read_text().split()[:200])
    pool, whole = re.search(r"held 1024 of 2\d\d\d tokens.* take (\S+) MiB.* take (\S+) MiB", result.stderr).groups()
    assert float(whole) > 2 * float(pool)


@pytest.mark.parametrize("text", ['it\'s "so"  ; `false` \\n * #1', "$5 $HOME $$ $(error expanded) ${", "a\nb, é)"])
def test_values_stay_text(make_run, text):
    assert make_run(f"MODEL={text}", f"FILE={text}", f"PROMPT={text}") == ["run", text, "-f", text, "-p", text]


def test_a_leading_tilde_is_the_home_folder(make_run):
    assert make_run("MODEL=~/m", "FILE=~/a b", "PROMPT=~/") == ["run", "/home/me/m", "-f", "/home/me/a b", "-p", "~/"]


def test_without_a_file_there_is_only_the_prompt_or_a_chat(make_run):
    assert make_run("MODEL=m", "FILE=", "PROMPT=hi") == ["run", "m", "-p", "hi"]
    assert make_run("MODEL=m", "FILE=") == ["run", "m"]


def test_a_build_takes_the_newest_nvcc_and_notices_a_newer_one(tmp_path):
    found = subprocess.run([ROOT / "scripts/find-nvcc.sh"], capture_output=True, text=True).stdout.strip()
    if not found:
        pytest.skip("there is no nvcc")
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")
    (tmp_path / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.22)\nproject(probe CXX)\ninclude({ROOT}/cmake/cuda.cmake)\n"
        'file(WRITE ${PROJECT_BINARY_DIR}/chosen "${TIDEPOOL_CUDA} ${CMAKE_CUDA_COMPILER}")\n'
    )
    nvcc = tmp_path / "nvcc"

    def configure_beside(release):
        nvcc.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exec echo "release {release},"\nexec {found} "$@"\n')
        nvcc.chmod(0o755)
        command = ["cmake", "-B", "build", "-DTIDEPOOL_CUDA=ON", "-DCMAKE_CUDA_ARCHITECTURES=86-real"]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}, check=True)
        return (tmp_path / "build/chosen").read_text()

    assert configure_beside("11.8") == f"ON {found}"
    assert configure_beside("100.1") == f"ON {nvcc}"
