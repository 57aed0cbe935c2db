"""Models by folder and by hub id. The hub is a mock on this machine."""

import copy
import hashlib
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import moe_cpu.transformers
import numpy as np
import pytest
import torch
from gguf_models import Model
from moe_cpu import Layer, _checkpoints, _native
from reference import checkpoint
from safetensors.torch import load_file, save_file
from tiny import logits, tiny, usual_error

COMMITS = {"main": "1" * 40, "other": "2" * 40}


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        if self.path.startswith("/owner/"):
            hub.requests.append((self.command, self.path, self.headers["Authorization"]))
        revision, _, name = self.path.removeprefix("/owner/name/resolve/").partition("/")
        commit = COMMITS.get(revision, revision)
        path, body = hub.root / commit / name, b""
        self.send_response(200 if path.is_file() else 404)
        if path.is_file():
            body = path.read_bytes()
            small = hashlib.sha1(b"blob %d\0" % len(body) + body)
            self.send_header("ETag", (small if name.endswith(".json") else hashlib.sha256(body)).hexdigest())
        else:
            self.send_header("X-Error-Code", "EntryNotFound" if commit in COMMITS.values() else "RevisionNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return body[:-2048] + bytes(2048) if hub.corrupts and name.endswith(".safetensors") else body

    def do_GET(self):
        if not (self.server.lists_files and self.path.startswith("/api/models/owner/name")):
            return self.wfile.write(self.do_HEAD())
        folder = self.server.root / COMMITS["main"]
        files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*.*")]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"id": "owner/name", "sha": COMMITS["main"], "siblings": files}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.requests, server.corrupts = tmp_path / "hub", [], False
    server.lists_files = False
    server.endpoint = f"http://127.0.0.1:{server.server_port}"
    server.downloads = lambda: [path for method, path, _ in server.requests if method == "GET"]
    for name, value in {
        "ENDPOINT": server.endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "default"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()


def test_load_passes_on_the_hubs_keywords(hub, tmp_path):
    models = {name: tiny("mixtral") for name in COMMITS}
    for name, model in models.items():
        model.save_pretrained(hub.root / COMMITS[name])
    keywords = {"revision": "other", "cache_dir": tmp_path / "own", "dtype": torch.float32}
    with pytest.raises(OSError):
        moe_cpu.transformers.load("owner/name", local_files_only=True, **keywords)
    assert not hub.requests
    for more in {"token": "secret"}, {"local_files_only": True}:
        assert (
            usual_error(logits(moe_cpu.transformers.load("owner/name", **keywords, **more)), logits(models["other"]))
            < 5e-3
        )
    assert {token for *_, token in hub.requests} == {"Bearer secret"} and not (tmp_path / "default").exists()
    with pytest.raises(huggingface_hub.errors.RevisionNotFoundError):
        moe_cpu.transformers.load("owner/name", revision="no-such")


def test_an_unknown_model_is_refused_before_its_weights_are_fetched(hub):
    (hub.root / COMMITS["main"]).mkdir(parents=True)
    config = {"model_type": "unheard_of", "auto_map": {"AutoConfig": "code.Config"}}
    (hub.root / COMMITS["main"] / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="model_type.*unheard_of"):
        moe_cpu.transformers.load("owner/name")
    assert all(path.endswith("config.json") for _, path, _ in hub.requests)


def test_a_corrupt_download_is_refused_and_not_kept(hub):
    (hub.root / COMMITS["main"]).mkdir(parents=True)
    checkpoint(hub.root / COMMITS["main"])
    hub.corrupts, x = True, torch.randn(3, 128)
    with pytest.raises(OSError, match="model.safetensors: expected the hash"):
        Layer.from_pretrained("owner/name", 0)
    hub.corrupts = False
    assert Layer.from_pretrained("owner/name", 0)(x).equal(Layer.from_pretrained(hub.root / COMMITS["main"], 0)(x))


def test_a_gguf_model_is_picked_by_its_quantization(hub):
    (folder := hub.root / COMMITS["main"] / "Q8_0").mkdir(parents=True)
    Model("qwen3moe").save(folder / "tiny-Q8_0.gguf", split_max_tensors=2)
    hub.lists_files, x = True, torch.randn(3, 256)
    expected = Layer.from_pretrained(folder, 1)(x)
    assert Layer.from_pretrained("owner/name", 1)(x).equal(expected)
    (folder.parent / "tiny-Q4_0.gguf").write_text("not fetched")
    for name in ("owner/name", "owner/name:Q2_K"):
        with pytest.raises(ValueError, match="owner/name.*tiny-Q8_0.*tiny-Q4_0"):
            Layer.from_pretrained(name, 1)
    assert Layer.from_pretrained("owner/name:q8_0", 1)(x).equal(expected)
    assert not any("Q4_0" in path for path in hub.downloads())
    hub.lists_files = False
    assert Layer.from_pretrained("owner/name:Q8_0", 1, local_files_only=True)(x).equal(expected)
    with pytest.raises(NotImplementedError, match="GGUF"):
        moe_cpu.transformers.load("owner/name:Q8_0")


def test_modelopts_file_is_fetched(hub):
    (folder := hub.root / COMMITS["main"]).mkdir(parents=True)
    checkpoint(folder, "block_fp8")
    x = torch.randn(3, 128)
    expected = Layer.from_pretrained(folder, 0)(x)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": None}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8_PB_WO"}}))
    assert Layer.from_pretrained("owner/name", 0)(x).equal(expected)
    assert any(path.endswith("hf_quant_config.json") for path in hub.downloads())


def test_the_command_and_huggingface_hub_share_one_cache(hub, tmp_path):
    if "MOE_COMMAND" not in os.environ:
        pytest.skip("MOE_COMMAND does not name the moe command")
    (hub.root / COMMITS["main"]).mkdir(parents=True)
    checkpoint(hub.root / COMMITS["main"])

    def command(cache):
        variables = {"HF_ENDPOINT": hub.endpoint, "HF_HUB_CACHE": str(cache), "HOME": str(tmp_path)}
        subprocess.run([os.environ["MOE_COMMAND"], "inspect", "owner/name"], env=variables, check=True)

    def library(cache):
        for name in "config.json", "model.safetensors":
            huggingface_hub.hf_hub_download("owner/name", name, cache_dir=cache)

    for first, second in (command, library), (library, command):
        hub.requests.clear()
        first(cache := tmp_path / first.__name__)
        second(cache)
        found = huggingface_hub.scan_cache_dir(cache)
        assert len(hub.downloads()) == 2 and not found.warnings and [it.nb_files for it in found.repos] == [2]


def test_layers_share_one_reading_of_an_unchanged_checkpoint_and_no_file_stays_open(tmp_path, monkeypatch):
    opened, model, x = [], _native.Model, torch.randn(3, 128)
    monkeypatch.setattr(_native, "Model", lambda path: opened.append(path) or model(path))
    monkeypatch.setattr(_checkpoints, "_SETTLED_NS", -1)
    checkpoint(tmp_path, layers=2)
    before = [Layer.from_pretrained(tmp_path, layer)(x) for layer in (0, 1)]
    assert len(opened) == 1
    assert not [link for link in Path("/proc/self/fd").iterdir() if link.resolve().parent == tmp_path]
    checkpoint(tmp_path, layers=3)
    assert not Layer.from_pretrained(tmp_path, 0)(x).equal(before[0]) and len(opened) == 2
    with pytest.raises(FileNotFoundError, match="config.json"):
        Layer.from_pretrained(tmp_path / "absent", 0)


def test_batches_with_an_output_read_only_arrays_and_copies(tmp_path):
    checkpoint(tmp_path)
    layer, x = Layer.from_pretrained(tmp_path / "config.json", 0), torch.randn(2, 3, 128)
    expected = layer(x.reshape(6, 128))
    for shape in (2, 3, 128), (6, 128):
        output = torch.empty(shape)
        assert layer(x, output=output) is output and output.reshape(6, 128).equal(expected)
    with pytest.raises(ValueError, match=r"output: expected shape \[2, 3, 128\], found \[3, 2, 128\]"):
        layer(x, output=torch.empty(3, 2, 128))
    assert layer(torch.empty(1, 0, 128)).shape == (1, 0, 128)
    assert copy.deepcopy(layer)(x).equal(layer(x))

    class Old(np.ndarray):
        """As NumPy before 2.1 has it."""

        def __dlpack__(self):
            if not self.flags.writeable:
                raise BufferError("Cannot export readonly array")
            return super().__dlpack__()

    frozen, weight = x.numpy().copy(), np.ones((5, 128), "f").view(Old)
    frozen.flags.writeable = weight.flags.writeable = False
    assert (layer(frozen) == layer(x).numpy()).all()
    assert copy.deepcopy(moe_cpu.Linear(weight, in_features=128, out_features=5))(frozen).shape == (2, 3, 5)
    with pytest.raises(ValueError, match="output: expected a writable tensor"):
        layer(x, output=frozen)


@pytest.mark.parametrize("kind", ["kimi_k2", "kimi_k25"])
@pytest.mark.parametrize("keywords", [{}, {"trust_remote_code": False}, {"trust_remote_code": True}])
def test_kimi_loads_without_its_own_code(kind, keywords, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("a prompt"))
    model = tiny("deepseek_v3")
    model.save_pretrained(tmp_path)
    code = {"auto_map": {"AutoConfig": "absent.Config", "AutoModelForCausalLM": "absent.Model"}}
    config = json.loads((tmp_path / "config.json").read_text()) | code | {"model_type": "kimi_k2"}
    if kind == "kimi_k25":
        config = code | {"model_type": kind, "text_config": config, "vision_config": {}}
        tensors = {f"language_model.{name}": it for name, it in load_file(tmp_path / "model.safetensors").items()}
        save_file(tensors | {"vision_tower.weight": torch.ones(3)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    loaded = moe_cpu.transformers.load(tmp_path, dtype=torch.float32, **keywords)
    assert usual_error(logits(copy.deepcopy(loaded)), logits(model)) < 5e-3
