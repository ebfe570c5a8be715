"""What is installed, outside the checkout, does the main job."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from servers import HELLO, HELLO_TEXT

ROOT = Path(__file__).parents[2]


def output(*command, **options):
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prefix(build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed") / "with space"
    output("cmake", "--install", build_dir, "--component", "main", "--prefix", folder)
    return folder


def test_a_cmake_project_finds_the_library_and_chats(prefix, scripted_model, tmp_path):
    output("cmake", "-S", ROOT / "examples/chat", "-B", tmp_path, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    output("cmake", "--build", tmp_path)
    assert output(tmp_path / "chat", scripted_model(*HELLO), "Hi") == f"{HELLO_TEXT}\n({len(HELLO)} tokens)\n"
    refused = subprocess.run([tmp_path / "chat", "absent.gguf", "Hi"], capture_output=True, text=True)
    assert refused.returncode == 1 and "does not exist" in refused.stderr


def test_the_debian_package_names_its_libraries_and_runs(build_dir, scripted_model, tmp_path):
    output("cpack", "-B", tmp_path, "-D", "CPACK_DEBIAN_COMPRESSION_TYPE=zstd", cwd=build_dir)
    (package,) = tmp_path.glob("tidepool_*.deb")
    assert "libpcre2" in output("dpkg-deb", "--field", package, "Depends")
    output("dpkg-deb", "--extract", package, tmp_path / "root")
    assert (tmp_path / "root/usr/lib/systemd/system/tidepool.service").exists()
    program = tmp_path / "root/usr/bin/tidepool"
    assert HELLO_TEXT in output(program, "run", scripted_model(*HELLO), "-p", "Hi", cwd=tmp_path)
    assert output(program, "--version").split()[1] == output("dpkg-deb", "--field", package, "Version").strip()


def test_the_python_package_brings_the_command(build_dir, scripted_model):
    command = [sys.executable, "-m", "tidepool", "run", scripted_model(*HELLO), "-p", "Hi"]
    assert HELLO_TEXT in output(*command, cwd=build_dir / "python")


@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("tidepool se", {"serve"}),
        ("tidepool launch c", {"claude", "codex"}),
        ("tidepool run model.gguf --cache-t", {"--cache-type-k", "--cache-type-v"}),
        ("tidepool serve mo", set()),
    ],
)
def test_bash_completes(prefix, line, offers):
    script = 'source "$1"; COMP_WORDS=($2); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _tidepool; echo "${COMPREPLY[@]}"'
    environment = {"PATH": f"{prefix / 'bin'}:{os.environ['PATH']}"}
    installed = prefix / "share/bash-completion/completions/tidepool"
    assert set(output("bash", "-c", script, "bash", installed, line, env=environment).split()) == offers
