"""Files that llama.cpp quantised, against llama.cpp's own logits."""

import functools
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from measures import PASSAGE, kl_divergence, relative_error
from tiny_models import IN_GGUF, reference_logits

PREFIX = Path(os.environ.get("TIDEPOOL_LLAMA_CPP", Path(__file__).parents[2] / ".llama.cpp")).resolve()
pytestmark = pytest.mark.skipif(
    not (PREFIX / "bin/llama-results").exists(), reason="no llama.cpp; `make test` installs it if micromamba is there"
)

# A model, a recipe, and the types that its file must hold for the case to mean something.
CASES = [
    ("smollm2", "Q4_K_M", {"Q4_K", "Q6_K", "Q5_0", "Q8_0"}),
    ("smollm2", "Q8_0", {"Q8_0"}),
    ("llama3-biases", "Q4_0", {"Q4_0", "Q6_K"}),
    ("granite4", "Q5_0", {"Q5_0"}),
    ("smollm3", "Q5_0", {"Q5_0"}),
    ("qwen2", "Q4_1", {"Q4_1"}),
    ("qwen2-yarn", "Q5_1", {"Q5_1"}),
    ("qwen3", "Q5_K_M", {"Q5_K", "Q6_K"}),
    ("qwen35-ratio2", "Q5_K_M", {"Q5_K", "Q6_K"}),
    ("qwen35-ratio3-multimodal", "Q4_K_M", {"Q4_K", "Q6_K"}),
    ("qwen2", "Q2_K", {"Q2_K", "Q3_K"}),
    ("qwen3", "IQ4_XS", {"IQ4_XS"}),
    ("smollm3", "IQ4_NL", {"IQ4_NL"}),
    ("qwen2", "IQ3_XS", {"IQ3_S", "IQ3_XXS"}),
    ("gemma3", "Q4_K_M", {"Q4_K", "Q6_K"}),
    ("qwen3moe", "MXFP4_MOE", {"MXFP4"}),
    ("mixtral", "Q4_K_M", {"Q4_K", "Q6_K"}),
]


def llama(program, *arguments):
    result = subprocess.run([PREFIX / "bin" / program, *arguments], capture_output=True, errors="replace", timeout=600)
    assert result.returncode == 0, result.stderr[-2000:]


def read_tensors(path):
    return {tensor.name: tensor for tensor in pytest.importorskip("gguf").GGUFReader(path).tensors}


def llama_logits(model, folder, *flags):
    """The tokens of PASSAGE, and the logits at each."""
    output = folder / "results.gguf"
    settings = ["-c", "1024", "--device", "none", "--threads", "1"]
    llama("llama-results", "-m", model, "-p", PASSAGE, "-o", output, *settings, *flags)
    tensors = read_tensors(output)
    tokens = np.array(tensors["tokens"].data)
    return tokens, np.array(tensors["logits"].data).reshape(len(tokens), -1)


def exact_logits(model, folder):
    """The same with weights dequantised, and all arithmetic in f32."""
    dequantised = folder / "f32.gguf"
    llama("llama-quantize", "--allow-requantize", model, dequantised, "F32")
    try:
        return llama_logits(dequantised, folder, "-ctk", "f32", "-ctv", "f32", "-fa", "off")
    finally:
        dequantised.unlink()


@dataclass
class Quantised:
    path: Path
    tokens: np.ndarray
    theirs: np.ndarray
    exact: np.ndarray


@pytest.fixture(scope="module")
def quantise(tmp_path_factory):
    @functools.cache
    def run(model, recipe):
        folder = tmp_path_factory.mktemp(recipe)
        path = folder / "model.gguf"
        importance = ["--imatrix", folder / "importance.gguf"] if recipe[:3] in ("IQ1", "IQ2", "IQ3") else []
        if importance:
            (folder / "text").write_text(PASSAGE)
            llama("llama-imatrix", "-m", model, "-f", folder / "text", "-o", importance[1], "-c", "128", "-t", "1")
        llama("llama-quantize", *importance, model, path, recipe)
        # From 32 rows on, this build dequantises the weights and calls BLAS. Smaller steps use its quantised kernels.
        return Quantised(path, *llama_logits(path, folder, "--ubatch-size", "16"), exact_logits(path, folder)[1])

    return run


@pytest.mark.parametrize("name", IN_GGUF)
def test_llama_cpp_reads_the_converters_files_as_transformers_reads_the_folders(tiny_model, name, tmp_path):
    if name == "laguna":
        pytest.xfail("this release of llama.cpp does not know Laguna")
    model = tiny_model(name)
    tokens, logits = exact_logits(model.gguf, tmp_path)
    assert relative_error(logits, reference_logits(model.model, tokens)).max() < 1e-3


@pytest.mark.parametrize(("name", "recipe", "types"), CASES, ids=[f"{name}-{recipe}" for name, recipe, _ in CASES])
def test_quantised_file(tidepool, quantise, tiny_model, name, recipe, types, request):
    case = quantise(request.getfixturevalue("smollm2_gguf") if name == "smollm2" else tiny_model(name).gguf, recipe)
    assert types <= tidepool.tensor_types(case.path)
    ours = tidepool.logits(case.path, case.tokens, len(case.tokens) - 32)
    our_kl, their_kl = kl_divergence(ours, case.exact), kl_divergence(case.theirs, case.exact)

    # Where both round activations alike, either may come out ahead by chance: allow three standard errors.
    print(f"mean KL from the exact result: {our_kl.mean():.2e}, llama.cpp {their_kl.mean():.2e}")
    excess = our_kl - their_kl
    assert excess.mean() < 3 * excess.std() / len(excess) ** 0.5
    # Small divergences are squared distances, so two results equally near the exact one differ by at most four times.
    assert kl_divergence(ours, case.theirs).mean() < 4 * their_kl.mean() < 0.05


def test_a_file_that_llama_cpp_split(on_cpu, tiny_model, tmp_path):
    whole = tiny_model("qwen2").gguf
    llama("llama-gguf-split", "--split-max-tensors", "10", whole, tmp_path / "m")
    parts = sorted(tmp_path.glob("m-*.gguf"))
    assert len(parts) > 2
    np.testing.assert_array_equal(on_cpu.logits(parts[0], range(40), 30), on_cpu.logits(whole, range(40), 30))
