"""Fixtures for all the Python tests. Packages that only some tests need are imported where they are used."""

import os
import sys
from pathlib import Path

import pytest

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
