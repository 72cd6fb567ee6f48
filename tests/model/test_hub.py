"""Downloads from a mock hub, and shares the cache with huggingface_hub."""

import hashlib
import json
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir

from tests.mock_http import mock_http
from tests.server_process import program

MODEL = "owner/tiny"
COMMIT = "c0" * 20
INDEX = "model.safetensors.index.json"
SMALL = {
    "config.json": b'{"model_type": "llama"}',
    "generation_config.json": b'{"eos_token_id": 1}',
    "tokenizer.json": b"{}",
    "tokenizer_config.json": b'{"chat_template": "x"}',
    INDEX: json.dumps({"weight_map": {"a.0": "a.safetensors", "b.0": "more/b 2.safetensors"}}).encode(),
}
SHARDS = {
    name: random.Random(name).randbytes(1_200_000) for name in ("a.safetensors", "more/b 2.safetensors")
}


class Hub:
    """Answers as the real one does: small files by a relative redirect, and weights from another server."""

    def __init__(self, home):
        self.home = home
        self.files = SMALL | SHARDS | {"consolidated.safetensors": b"stray"}
        self.requests = []
        self.storage_requests = []
        self.token = None  # Set, it is required.
        self.ranges = True
        self.cuts = []  # How many bytes to send of each of the next downloads of weights.
        self.damage = False

    def file_at(self, request):
        return self.files.get(request.path.split("/", 5)[-1].replace("%20", " "))

    def answer(self, request):
        self.requests.append(request)
        data = self.file_at(request)
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            return request.reply(401)
        if data is None or not request.path.startswith(f"/{MODEL}/"):
            return request.reply(404)
        headers = {"X-Repo-Commit": COMMIT}
        if request.path.endswith(".safetensors"):
            linked = {"X-Linked-ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Linked-Size": len(data)}
            return request.reply(
                302, headers=headers | linked | {"Location": self.storage_url + request.path}
            )
        if "/resolve/" in request.path:
            return request.reply(
                307, headers=headers | {"Location": request.path.replace("resolve", "cached")}
            )
        request.reply(200, data, headers | {"ETag": f'W/"{hashlib.sha1(data).hexdigest()}"'})

    def answer_from_storage(self, request):
        self.storage_requests.append(request)
        data = self.file_at(request)[:: -1 if self.damage else 1]
        start = int(request.headers["Range"][6:-1]) if self.ranges and request.headers["Range"] else 0
        headers = {"Content-Length": len(data) - start}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        request.reply(206 if start else 200, data[start:][: self.cuts.pop(0) if self.cuts else None], headers)

    def run(self, *arguments, **env):
        env = {"HF_HOME": str(self.home), "HF_ENDPOINT": self.url + "/"} | env
        command = [program().with_name("hub_probe"), *arguments]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)

    def get(self, *arguments, **env):
        """Returns the contents of the model's folder."""
        result = self.run(*arguments, **env)
        assert result.returncode == 0, result.stdout
        folder = Path(result.stdout)
        return {
            str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()
        }


@pytest.fixture
def hub(tmp_path):
    hub = Hub(tmp_path)
    with mock_http(hub.answer) as hub.url, mock_http(hub.answer_from_storage) as storage_url:
        hub.storage_url = storage_url.replace("127.0.0.1", "localhost")
        yield hub


def test_small_files_come_first_and_then_only_wanted_shards(hub):
    assert hub.get(MODEL) == SMALL
    assert hub.get(MODEL, "a.").keys() == {*SMALL, "a.safetensors"}
    assert "1 of 1 MB" in hub.run(MODEL, "").stderr
    hub.requests.clear()
    assert hub.get(MODEL, "") == hub.get(f"{MODEL}@{COMMIT}", "") == SMALL | SHARDS
    assert hub.requests == []


def test_a_model_with_one_file_of_weights(hub):
    del hub.files[INDEX]
    assert "must be in safetensors files" in hub.run(MODEL, "").stdout
    hub.files["model.safetensors"] = b"weights"
    assert hub.get(MODEL, "")["model.safetensors"] == b"weights"


def test_huggingface_hub_reads_our_cache(hub):
    hub.get(MODEL, "")
    for name, data in (SMALL | SHARDS).items():
        path = hf_hub_download(MODEL, name, cache_dir=hub.home / "hub", local_files_only=True)
        assert Path(path).read_bytes() == data
    cache = scan_cache_dir(hub.home / "hub")
    assert not cache.warnings and [set(repo.refs) for repo in cache.repos] == [{"main"}]


def test_we_read_and_complete_the_cache_of_huggingface_hub(hub):
    def download(names):
        for name in names:
            hf_hub_download(MODEL, name, cache_dir=hub.home / "hub", endpoint=hub.url, token=False)
        hub.requests.clear()
        hub.storage_requests.clear()

    download(SMALL | SHARDS)
    assert hub.get(MODEL, "") == SMALL | SHARDS
    assert hub.requests == []
    next(hub.home.rglob("tokenizer.json")).resolve().unlink()
    assert hub.get(MODEL, "") == SMALL | SHARDS
    assert hub.storage_requests == []


@pytest.mark.parametrize("ranges", [True, False])
def test_a_cut_download_resumes_in_the_same_run_and_in_the_next(hub, ranges):
    hub.cuts = [1000, 500, 0, 0, 0]
    assert hub.run(MODEL, "a.").returncode == 1
    assert "a.safetensors" not in hub.get(MODEL)
    hub.ranges = ranges
    assert hub.get(MODEL, "a.")["a.safetensors"] == SHARDS["a.safetensors"]
    asked = [request.headers["Range"] for request in hub.storage_requests]
    assert asked == [None, "bytes=1000-", *["bytes=1500-"] * 4] + ([] if ranges else [None])


def test_a_damaged_download_is_thrown_away(hub):
    hub.damage = True
    assert "checksum" in hub.run(MODEL, "").stdout
    hub.damage = False
    assert hub.get(MODEL, "") == SMALL | SHARDS


def test_processes_that_start_together_download_each_file_once(hub):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: hub.get(MODEL, ""), range(4))) == [SMALL | SHARDS] * 4
    assert len(hub.storage_requests) == len(SHARDS)


def test_the_token_goes_to_the_hub_alone(hub):
    hub.token = "made-up-token"
    assert "set HF_TOKEN" in hub.run(MODEL).stdout
    assert hub.get(MODEL, "a.", HF_TOKEN=hub.token)
    (hub.home / "token").write_text(hub.token + "\r\n")
    assert hub.get(MODEL, "") == SMALL | SHARDS
    assert [request.headers["Authorization"] for request in hub.storage_requests] == [None, None]


def test_offline_and_the_cache_folder(hub):
    settings = {"HOME": str(hub.home), "HF_HUB_CACHE": "~/elsewhere"}
    assert "HF_HUB_OFFLINE" in hub.run(MODEL, HF_HUB_OFFLINE="1", **settings).stdout
    assert hub.requests == []
    assert hub.run(MODEL, **settings).stdout == f"{hub.home}/elsewhere/models--owner--tiny/snapshots/{COMMIT}"
    assert hub.get(MODEL, HF_HUB_OFFLINE="true", **settings) == SMALL
    assert "a.safetensors is not in the cache" in hub.run(MODEL, "", HF_HUB_OFFLINE="1", **settings).stdout


def test_folders_and_bad_names(hub):
    (hub.home / "config.json").write_text("{}")
    assert hub.run(hub.home, "").stdout == str(hub.home)
    assert "is a file" in hub.run(hub.home / "config.json").stdout
    for name in ("./absent", "/absent", "a/b/c", "a/b@../c", ""):
        assert "neither a folder nor a model name" in hub.run(name).stdout
    assert hub.requests == []
    assert "no such model" in hub.run("owner/absent").stdout
    assert not (hub.home / "hub").exists()


def test_an_index_that_names_a_missing_or_outside_shard(hub):
    del hub.files["a.safetensors"]
    assert "a.safetensors: HTTP 404" in hub.run(MODEL, "").stdout
    next(hub.home.rglob(INDEX)).write_text('{"weight_map": {"a.0": "../outside"}}')
    assert "not a file in the model's folder" in hub.run(MODEL, "").stdout
