"""Downloads, from a mock hub on the loopback interface."""

import fcntl
import json
import shutil
import ssl
import struct
import subprocess
import threading
import time
from email.utils import formatdate
from pathlib import Path

import pytest

import gguf_file
from mock_hub import REPOSITORY, MockHub, checksum

WEIGHTS = "model.safetensors"
SIDECARS = {
    "config.json": b'{"model_type": "llama"}',
    "generation_config.json": b'{"top_k": 20}',
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b'{"chat_template": "hello"}',
}


def safetensors(tensor):
    data = bytes(range(251)) * 4000
    header = json.dumps({tensor: {"dtype": "F32", "shape": [len(data) // 4], "data_offsets": [0, len(data)]}})
    return struct.pack("<Q", len(header)) + header.encode() + data


def gguf(name, **split):
    return gguf_file.header({"general.name": name, **{f"split.{key}": value for key, value in split.items()}}, [])


class User:
    """Someone with an empty home folder, whose only hub is the mock."""

    def __init__(self, program, hub, home):
        self.program, self.home = program, home
        self.environment = {"HOME": str(home), "HF_ENDPOINT": hub.url + "/"}
        self.cache = home / ".cache/huggingface/hub"
        self.folder = self.cache / "models--org--model"
        self.blob = self.folder / "blobs" / checksum(WEIGHTS, hub.files[WEIGHTS])
        self.partial = self.blob.with_suffix(".incomplete")

    def start(self, model=REPOSITORY, **variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([self.program, model], cwd=self.home, env=self.environment | variables, **pipes)

    def open(self, model=REPOSITORY, **variables):
        process = self.start(model, **variables)
        out, self.log = process.communicate(timeout=60)
        assert process.returncode == 0, self.log
        return json.loads(out)

    def refusal(self, model=REPOSITORY, **variables):
        process = self.start(model, **variables)
        [line] = [line for line in process.communicate(timeout=60)[1].splitlines() if not line.startswith("progress")]
        assert process.returncode == 1 and "; " in line
        return line

    def has_weights(self):
        return self.blob.exists() or any(self.folder.glob(f"snapshots/*/{WEIGHTS}"))


@pytest.fixture
def hub():
    hub = MockHub()
    hub.files = SIDECARS | {WEIGHTS: safetensors("a"), "README.md": b"#", "pytorch_model.bin": b"0", "m.gguf": b"1"}
    yield hub
    hub.close()


@pytest.fixture
def user(build_dir, hub, tmp_path):
    return User(build_dir / "format_probe", hub, tmp_path)


def cut_weights(hub, *sizes):
    """Break off the next downloads of the weights after so many bytes."""
    cuts = iter(sizes)
    hub.alter = lambda name, body: body[: next(cuts, None)] if name == WEIGHTS else body


def weight_ranges(hub):
    return [request.range for request in hub.downloads() if request.name == WEIGHTS]


def test_fetches_only_what_is_needed_with_progress(hub, user):
    assert user.open()["path"] == str(user.folder / "snapshots" / hub.commit)
    assert sorted(request.name for request in hub.downloads()) == sorted([*SIDECARS, WEIGHTS])
    assert user.blob.read_bytes() == hub.files[WEIGHTS]
    done = [int(line.split()[1]) for line in user.log.splitlines() if line.endswith(WEIGHTS)]
    assert len(done) > 1 and done == sorted(done) and done.index(len(hub.files[WEIGHTS])) == len(done) - 1


def test_a_cached_model_needs_no_network(hub, user):
    first = user.open()
    hub.requests.clear()
    assert user.open() == first == user.open(HF_HUB_OFFLINE="1")
    assert not hub.requests and not user.log


def test_huggingface_hub_reads_our_cache(hub, user):
    client = pytest.importorskip("huggingface_hub")
    folder = Path(user.open()["path"])
    assert client.try_to_load_from_cache(REPOSITORY, WEIGHTS, cache_dir=user.cache) == str(folder / WEIGHTS)
    scan = client.scan_cache_dir(user.cache)
    assert not scan.warnings and [repository.nb_files for repository in scan.repos] == [len(SIDECARS) + 1]


@pytest.mark.parametrize("left_out", [None, "generation_config.json", WEIGHTS])
def test_we_complete_the_cache_of_huggingface_hub(hub, user, left_out):
    client = pytest.importorskip("huggingface_hub")
    for name in {*SIDECARS, WEIGHTS} - {left_out}:
        client.hf_hub_download(REPOSITORY, name, cache_dir=user.cache, endpoint=hub.url, token=False)
    hub.requests.clear()
    user.open()
    assert [request.name for request in hub.downloads()] == ([left_out] if left_out else [])
    assert bool(hub.requests) == bool(left_out)


@pytest.mark.parametrize(
    ("variable", "below"), [("HF_HUB_CACHE", ""), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")]
)
def test_variables_move_the_cache(user, variable, below):
    assert Path(user.open(**{variable: "~/big disk"})["path"]).parents[2] == user.home / "big disk" / below


def test_shards(hub, user):
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "visual.c": "3.safetensors"}}
    hub.files = SIDECARS | {file: safetensors(tensor) for tensor, file in index["weight_map"].items()}
    hub.files["model.safetensors.index.json"] = json.dumps(index).encode()
    assert list(user.open()["tensors"]) == ["a", "b"]
    assert "3.safetensors" not in {request.name for request in hub.requests}


def test_quants(hub, user):
    hub.files = {name: gguf(name) for name in ("m-Q4_K_M.gguf", "m é#-Q8_0.gguf", "mmproj-Q8_0.gguf")}
    hub.files |= {f"BF16/m-0000{n + 1}-of-00002.gguf": gguf("split", no=n, count=2) for n in range(2)}
    assert user.open("org/model:q8_0")["metadata"]["general.name"] == "m é#-Q8_0.gguf"
    assert user.open("org/model")["metadata"]["general.name"] == "m-Q4_K_M.gguf"
    assert user.open("org/model:BF16")["metadata"]["general.name"] == "split"
    assert len(hub.downloads()) == 4
    assert "m-Q4_K_M.gguf" in user.refusal("org/model:Q2_K")


def test_drafters_beside_a_model_are_taken_only_by_name(hub, user):
    drafters = ["mtp-m-Q8_0.gguf", "dflash-m-Q8_0.gguf", "DSpark-m-Q8_0.gguf", "more/eagle3-m-Q4_0.gguf"]
    hub.files = {name: gguf(name) for name in [*drafters, "m-MTP-Q8_0.gguf"]}
    for asked, name in ((":dflash", drafters[1]), (f":{drafters[0]}", drafters[0]), (":Q8_0", ""), ("", "")):
        assert user.open(REPOSITORY + asked)["metadata"]["general.name"] == (name or "m-MTP-Q8_0.gguf")
    assert user.open(user.folder / "snapshots" / hub.commit)["metadata"]["general.name"] == "m-MTP-Q8_0.gguf"
    assert "no file for 'Q4_0'" in user.refusal("org/model:Q4_0")


def test_a_drafters_own_repository_needs_no_tokenizer(hub, user):
    hub.files = {
        "config.json": b'{"model_type": "qwen3", "architectures": ["DFlashDraftModel"]}',
        WEIGHTS: safetensors("a"),
    }
    assert user.open() == user.open(HF_HUB_OFFLINE="1")
    hub.files, hub.commit = {"dflash-m-Q8_0.gguf": gguf("drafter")}, "d" * 40
    assert user.open("org/model:Q8_0")["metadata"]["general.name"] == "drafter"


@pytest.mark.parametrize("asked", [("hub", "GET", ""), ("hub", "HEAD", WEIGHTS), ("cdn", "GET", WEIGHTS)])
def test_a_busy_hub_is_left_alone_for_as_long_as_it_asks(hub, user, asked):
    times = []

    def busy(request):
        if request[:3] == asked:
            times.append(time.monotonic())
            return 1 if len(times) == 1 else None

    hub.busy = busy
    user.open()
    assert len(times) == 2 and times[1] - times[0] >= 1 and "waiting 1 s" in user.log


def test_a_wait_of_hours_is_left_to_the_user(hub, user):
    hub.busy = lambda request: formatdate(time.time() + 7500, usegmt=True) if request.server == "cdn" else None
    assert "try again in 7" in user.refusal()
    assert weight_ranges(hub) == [None]


def test_an_older_snapshot_serves_when_the_hub_cannot(hub, user):
    hub.files = {name: gguf(name) for name in ("m-Q4_K_M.gguf", "m-Q8_0.gguf")}
    old = user.open("org/model:Q8_0")
    hub.commit = "d" * 40
    user.open("org/model:Q4_K_M")
    assert user.open("org/model:Q8_0", HF_HUB_OFFLINE="1") == old
    assert hub.commit in user.open("org/model:Q8_0")["path"]
    assert len(hub.downloads()) == 2


@pytest.mark.parametrize("honours_range", [True, False])
def test_a_broken_connection_resumes(hub, user, honours_range):
    hub.honours_range = honours_range
    cut_weights(hub, 1000, 300_000)
    user.open()
    assert weight_ranges(hub) == [None, "bytes=1000-", "bytes=301000-" if honours_range else "bytes=300000-"]
    assert user.blob.read_bytes() == hub.files[WEIGHTS]


def test_a_failed_run_leaves_no_half_file_and_the_next_resumes(hub, user):
    cut_weights(hub, 5000, 0, 0, 0, 0)
    assert "try again" in user.refusal()
    assert not user.has_weights() and user.partial.stat().st_size == 5000
    assert "HF_HUB_OFFLINE" in user.refusal(HF_HUB_OFFLINE="1")
    hub.requests.clear()
    user.open()
    assert [(request.name, request.range) for request in hub.downloads()] == [(WEIGHTS, "bytes=5000-")]
    assert not user.partial.exists()


@pytest.mark.parametrize("size", [100, 2_000_000])
def test_a_wrong_partial_file_is_replaced(hub, user, size):
    user.partial.parent.mkdir(parents=True)
    user.partial.write_bytes(bytes(size))
    user.open()
    assert user.blob.read_bytes() == hub.files[WEIGHTS]


@pytest.mark.parametrize("damaged", [WEIGHTS, "tokenizer.json"])
def test_damaged_contents_are_discarded(hub, user, damaged):
    hub.alter = lambda name, body: body[:-1] + b"?" if name == damaged else body
    assert f"{damaged} of org/model does not match" in user.refusal()
    assert not user.has_weights() and not list(user.folder.glob("blobs/*.incomplete"))


def test_no_more_is_taken_than_was_announced(hub, user):
    hub.alter = lambda name, body: body + b"more"
    assert "more of config.json than it announced" in user.refusal()


def test_two_processes_download_once(hub, user):
    started, release = threading.Event(), threading.Event()

    def hold(name, body):
        if name == WEIGHTS:
            started.set()
            release.wait(60)
        return body

    hub.alter = hold
    first = user.start()
    assert started.wait(60)
    lock = user.cache / ".locks/models--org--model" / f"{user.blob.name}.lock"
    with lock.open() as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    second = user.start()
    assert "waiting" in second.stderr.readline()
    release.set()
    assert first.communicate(timeout=60)[0] == second.communicate(timeout=60)[0] != ""
    assert weight_ranges(hub) == [None]


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_to_the_hub_alone(hub, user, source):
    hub.token = "hf_mock"
    assert "HF_TOKEN" in user.refusal()
    assert "hf_wrong" not in user.refusal(HF_TOKEN="hf_wrong")
    if source == "file":
        user.cache.parent.mkdir(parents=True, exist_ok=True)
        (user.cache.parent / "token").write_text("hf_mock\r\n")
    user.open(HF_TOKEN="hf_mock" if source == "variable" else "")
    assert [request.authorization for request in hub.requests if request.server == "cdn"] == [None]


@pytest.mark.parametrize("through", ["name", "absolute name", "etag", "commit", "index"])
def test_the_server_cannot_name_a_place_outside_the_cache(hub, user, through):
    outside = user.home / "outside"
    if through == "etag":
        hub.etags["config.json"] = "../../../../../outside"
    elif through == "commit":
        hub.commit = "../../../../../outside"
    elif through == "index":
        index = {"weight_map": {"a": f"{outside}.safetensors"}}
        hub.files = SIDECARS | {"model.safetensors.index.json": json.dumps(index).encode()}
    else:
        hub.files = {f"{'../../../../../../outside' if through == 'name' else outside}.gguf": gguf("m")}
    user.refusal()
    assert not list(user.home.glob("outside*"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"config.json": b'{"quantization_config": {"quant_method": "gptq"}}'}, "quantization_config (gptq)"),
        ({"tokenizer.json": None}, "lacks tokenizer.json"),
        ({WEIGHTS: None, "m.gguf": None}, "neither safetensors nor GGUF"),
        ({WEIGHTS: None, "m.gguf": None, "adapter_config.json": b"{}"}, "adapter"),
    ],
)
def test_an_unusable_repository_is_refused_before_its_weights_are_fetched(hub, user, change, words):
    hub.files = {name: data for name, data in (hub.files | change).items() if data}
    assert words in user.refusal()
    assert not weight_ranges(hub)


def test_other_refusals(hub, user):
    assert "does not exist" in user.refusal("models/absent.gguf")
    assert "does not exist" in user.refusal("./absent")
    assert "HF_HUB_OFFLINE" in user.refusal(HF_HUB_OFFLINE="true")
    assert not hub.requests
    assert "check the spelling" in user.refusal("org/absent")
    (user.home / "file").touch()
    assert "HF_HOME" in user.refusal(HF_HOME=str(user.home / "file"))
    hub.content_status = 404
    assert "HTTP 404" in user.refusal()


def test_a_private_certificate_authority(build_dir, hub, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("no openssl program to make a certificate with")
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -nodes -newkey ed25519 -subj /CN=mock -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    secure = MockHub(tls)
    try:
        secure.files = hub.files
        user = User(build_dir / "format_probe", secure, tmp_path)
        assert "CURL_CA_BUNDLE" in user.refusal()
        for variable in ("CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"):
            user.open(**{variable: str(certificate), "HF_HOME": f"~/{variable}"})
        secure.cdn_url = hub.cdn_url
        assert "not HTTPS" in user.refusal(CURL_CA_BUNDLE=str(certificate))
    finally:
        secure.close()
