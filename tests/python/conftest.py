"""Fixtures for all the Python tests. Packages that only some tests need are imported where they are used."""

import contextlib
import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from programs import Tidepool
from servers import Server

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tools"))

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]
NO_GPU = "no GPU: "


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than skip, the tests that need a GPU")
    parser.addoption(
        "--forbid-skips",
        action="store_true",
        help="fail, rather than skip, the tests that lack anything but a GPU: a model, a namespace or a program",
    )


def forbid_skip(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("--forbid-skips"):
        _, _, reason = report.longrepr
        if NO_GPU not in reason:
            report.outcome = "failed"
            report.longrepr = f"{reason} (a failure under --forbid-skips)"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return forbid_skip((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return forbid_skip((yield), collector.config)


@pytest.fixture(scope="session")
def build_dir():
    return Path(os.environ.get("TIDEPOOL_BUILD", ROOT / "build")).resolve()


@pytest.fixture(scope="session")
def smollm2():
    """The folder of a real checkpoint, from the Hugging Face cache or else from the hub."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        paths = [hub.try_to_load_from_cache(SMOLLM2, name) for name in SMOLLM2_FILES]
        if not all(isinstance(path, str) for path in paths):
            paths = [hub.hf_hub_download(SMOLLM2, name) for name in SMOLLM2_FILES]
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip(f"{SMOLLM2} is not cached and the hub cannot be reached")
    return Path(paths[0]).parent


@pytest.fixture(scope="session")
def smollm2_gguf(smollm2, tmp_path_factory):
    """The same model as a GGUF file in F16."""
    import gguf_converter

    path = gguf_converter.convert(smollm2, tmp_path_factory.mktemp("smollm2") / "f16.gguf")
    yield path
    path.unlink()


@pytest.fixture(scope="session")
def recall_model(tmp_path_factory):
    """A model that continues the last eight bytes as they continued before. A token is a byte."""
    import recall_gguf

    path = tmp_path_factory.mktemp("recall") / "recall.gguf"
    recall_gguf.write(path)
    return path


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    """Makes a model whose reply is always these pieces, once. The options are those of scripted_gguf.write."""
    import scripted_gguf

    @functools.cache
    def make(*pieces, **options):
        path = tmp_path_factory.mktemp("scripted") / "scripted.gguf"
        scripted_gguf.write(path, pieces, **options)
        return path

    return make


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Makes a random checkpoint by its name in tiny_models.RECIPES, once."""
    import tiny_models

    return functools.cache(lambda name: tiny_models.TinyModel(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def gpu(build_dir, recall_model, pytestconfig):
    result = Tidepool(build_dir, "cuda:0").call("inspect", recall_model)
    if result.returncode != 0:
        (pytest.fail if pytestconfig.getoption("--require-gpu") else pytest.skip)(NO_GPU + result.stderr.strip())
    return "cuda:0"


@pytest.fixture(params=["cpu", "cuda"])
def tidepool(request, build_dir):
    """The programs, on each device in turn."""
    return Tidepool(build_dir, request.getfixturevalue("gpu") if request.param == "cuda" else "cpu")


@pytest.fixture
def on_cpu(build_dir):
    """The programs, for tests in which the device plays no part."""
    return Tidepool(build_dir, "cpu")


@pytest.fixture(scope="module")
def scripted_server(build_dir, scripted_model):
    """Makes a server on the CPU whose reply is always these pieces, once for each module."""
    with contextlib.ExitStack() as running:

        @functools.cache
        def make(pieces, *flags, **options):
            model = scripted_model(*pieces, **options)
            return running.enter_context(Server(Tidepool(build_dir, "cpu"), model, "--threads", 1, *flags))

        yield make


@pytest.fixture(scope="session")
def offline():
    """The start of a command that runs in a network of its own, which has loopback only."""
    command = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if subprocess.run([*command, "true"], capture_output=True).returncode != 0:
        pytest.skip("this machine allows no network namespace")
    return command
