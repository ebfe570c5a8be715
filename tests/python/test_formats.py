"""The readers and the definition of each tensor type, against the `gguf` package."""

import json
import subprocess

import numpy as np
import pytest

# Where each block type keeps its f16 factors. Any other bytes make a valid block.
FACTORS = {
    "Q8_0": [0],
    "Q6_K": [208],
    "Q5_K": [0, 2],
    "Q4_K": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q3_K": [108],
    "Q2_K": [80, 82],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
    "MXFP4": [],
    **{name: [0] for name in ("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S")},
    "IQ1_M": [],
}


@pytest.fixture
def gguf():
    return pytest.importorskip("gguf")


@pytest.fixture
def probe(build_dir, tmp_path):
    def run(model):
        result = subprocess.run([build_dir / "format_probe", model, tmp_path / "values"], capture_output=True)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout), np.fromfile(tmp_path / "values", np.float32)

    return run


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", *FACTORS])
def test_values_equal_the_gguf_packages(gguf, probe, tmp_path, name):
    kind = gguf.GGMLQuantizationType[name]
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    rng = np.random.default_rng(0)
    columns = 2048 if name.startswith("IQ1") else 512  # enough to meet every point of a codebook
    blocks = rng.integers(0, 256, (128 * columns // block_values, block_bytes), np.uint8)
    if block_bytes == 2:
        blocks = np.arange(1 << 16, dtype=np.uint16).view(np.uint8)  # every value, subnormals and NaNs too
    for at in FACTORS.get(name, []):
        factors = rng.standard_normal((len(blocks), 1)) * 10 ** rng.uniform(-7, 1, (len(blocks), 1))
        blocks[:, at : at + 2] = factors.astype(np.float16).view(np.uint8)
    if name == "MXFP4":
        blocks[:, 0] %= 252  # larger exponents overflow
    if name == "IQ1_M":
        blocks[:, 55] &= 0xBF  # or the factor might not be finite
    rows = blocks.reshape(128, -1)
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_tensor("t", rows, raw_dtype=kind)
    finish(writer)

    report, values = probe(tmp_path / "m.gguf")
    assert report["tensors"] == {"t": [name, 128, columns]}
    np.testing.assert_array_equal(values, gguf.dequantize(rows, kind).ravel())


def test_metadata_of_every_type_and_split_files(gguf, probe, tmp_path):
    values = {"uint8": 255, "int8": -128, "uint16": 65535, "int16": -32768, "uint32": 2**32 - 1, "int32": -(2**31)}
    values |= {"uint64": 2**64 - 1, "int64": -(2**63), "float32": 0.15625, "float64": 0.1, "bool": True}
    values |= {"string": "naïve\n", "array": [["a", ""], [1, -2]]}
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=2, small_first_shard=True)
    for kind, value in values.items():
        getattr(writer, f"add_{kind}")(f"test.{kind}", value)
    tensors = np.arange(45, dtype=np.float32).reshape(3, 3, 5)
    for name, tensor in zip("abc", tensors, strict=True):
        writer.add_tensor(name, tensor)
    finish(writer)

    report, read = probe(tmp_path / "m-00001-of-00003.gguf")
    assert {kind: report["metadata"][f"test.{kind}"] for kind in values} == values
    np.testing.assert_array_equal(read, tensors.ravel())
