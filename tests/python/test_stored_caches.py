"""What a release wrote to its disk cache is found whole, and gives the reply of a cold run."""

import shutil
from pathlib import Path

import pytest

import stored_caches

FIXTURES = Path(__file__).parents[1] / "fixtures" / "disk-cache-v1"


@pytest.mark.parametrize(("model", "setting"), stored_caches.CASES)
def test_version_1_hits_in_full(tidepool, model, setting, tmp_path):
    cache = shutil.copytree(stored_caches.cache_of(FIXTURES, tidepool.device, model, setting), tmp_path / "cache")
    text = stored_caches.text(setting)
    run = ("run", *stored_caches.arguments(model, setting, tmp_path), "--max-tokens", 12)
    warm = tidepool.json(*run, "-p", text + "?", "--kv-cache-dir", cache)
    assert warm["cached_tokens"] == len(text)
    assert warm["tokens"] == tidepool.json(*run, "-p", text + "?")["tokens"]
    # So wrong pages would have shown.
    assert warm["tokens"] != tidepool.json(*run, "-p", text[:-64][::-1] + text[-64:] + "?")["tokens"]
