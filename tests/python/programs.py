"""The built programs, as the end-to-end tests call them."""

import json
import resource
import subprocess
import tempfile
from pathlib import Path

import numpy as np

F16_CACHE = ("--cache-type-k", "f16", "--cache-type-v", "f16")


class Tidepool:
    def __init__(self, build_dir, device):
        self.build_dir = build_dir
        self.device = device
        self.on_gpu = device != "cpu"

    def command(self, name, *arguments):
        device = [] if name == "tokenize" or "--device" in arguments else ["--device", self.device]
        return [str(word) for word in (self.build_dir / "tidepool", name, *arguments, *device)]

    def call(self, *arguments, input="", **options):
        command = self.command(*arguments)
        return subprocess.run(command, input=input, capture_output=True, errors="replace", timeout=600, **options)

    def json(self, *arguments, **options):
        result = self.call(*arguments, "--json", **options)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def refusal(self, *arguments):
        """The one line that says why, from a run that printed no result and did not crash."""
        # On the CPU, a huge allocation fails instead of succeeding untouched. CUDA and the sanitizers reserve too much
        # for a limit.
        unlimited = self.on_gpu or self.build_dir.name == "sanitize"
        limit = None if unlimited else lambda: resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        result = self.call(*arguments, preexec_fn=limit)
        lines = result.stderr.splitlines()
        assert (result.returncode, result.stdout, len(lines)) == (1, "", 1), result.stderr
        assert "; " in lines[0], f"no remedy in: {lines[0]}"
        assert "out of host memory" not in lines[0]
        return lines[0]

    def logits(self, model, tokens, prompt, *flags):
        """[token][vocabulary], with the first `prompt` tokens read together and the rest one by one."""
        with tempfile.TemporaryDirectory() as folder:
            given, found = Path(folder, "tokens"), Path(folder, "logits")
            np.asarray(tokens, np.int32).tofile(given)
            settings = ["--prompt", prompt, "--device", self.device, "--max-ctx", 1024, *F16_CACHE, *flags]
            command = [str(word) for word in (self.build_dir / "engine_probe", model, given, found, *settings)]
            result = subprocess.run(command, capture_output=True, text=True, timeout=600)
            assert result.returncode == 0, result.stderr
            return np.fromfile(found, np.float32).reshape(len(tokens), -1)

    def guesses(self, model, tokens, prompt, *flags):
        """What the drafter that the flags name expects after these tokens, of which `prompt` are read together."""
        settings = ["--device", self.device, "--max-ctx", 1024, *F16_CACHE, *flags]
        words = (self.build_dir / "draft_probe", model, prompt, ",".join(map(str, tokens)), *settings)
        result = subprocess.run([str(word) for word in words], capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stderr
        return np.loadtxt(result.stdout.splitlines())

    def tensor_types(self, model):
        report = json.loads(subprocess.check_output([self.build_dir / "format_probe", model]))
        return {kind for kind, _, _ in report["tensors"].values()}
