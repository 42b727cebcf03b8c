"""Every kind of download: truncated, corrupt, through a proxy, and onto a full disk."""

import contextlib
import errno
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from fake_files import (
    COMMIT,
    MODEL_CONFIG_FILES,
    REPO,
    build_hub_files,
    build_single_package_channel,
    redirect_hub,
    serve_files,
    sha256,
)
from mobile_set import SILENT_PROGRESS

from pytest_modeleval.backends.embedders import LocalEmbedder
from pytest_modeleval.backends.servers import conda, install
from pytest_modeleval.backends.weights import convert
from pytest_modeleval.backends.weights.resolve import resolve_weights
from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.errors import ModelevalError, OptInRequiredError, RunError
from pytest_modeleval.core.files import get_cache_directory
from pytest_modeleval.suites.mobile.assets import AssetStore, HubAsset, PinnedAsset
from pytest_modeleval.system import huggingface as hub

CONTENT = b"GGUF" + bytes(range(256)) * 20
POOLING = b'{"pooling": "cls"}'
HUB_ASSET_PATH = f"/datasets/{REPO}/resolve/{COMMIT}/pinned.csv"
SETTINGS = Settings(candidates="unused", datasets="unused", embed_model=REPO)


def fetch_weights(file="", allows_download=True):
    return resolve_weights(
        Candidate(tag="a", name="a", source=f"hf://{REPO}{file}"), allows_download, SETTINGS, SILENT_PROGRESS
    )


def fetch_asset(asset_type, path):
    asset = asset_type("pinned", huggingface_hub.constants.ENDPOINT + path, sha256(CONTENT))
    return AssetStore(Path("absent"), False, SILENT_PROGRESS).fetch_file(asset)


def load_embedder(settings=SETTINGS):
    """Load the embedder, and return the path of its weights."""
    path, pooling = LocalEmbedder(settings, SILENT_PROGRESS).embed_texts([])
    assert pooling == POOLING
    return path


class FakeTransformer:
    """Like SentenceTransformer, this loads without its configuration files, and then pools differently."""

    def __init__(self, name_or_path, **_):
        self.path = Path(hub.find_cached_hub_file(REPO, "model.safetensors") or "absent")
        self.path.stat()

    def encode(self, *_, **__):
        pooling = self.path.with_name("modules.json")
        return self.path, pooling.exists() and pooling.read_bytes()


#: The file that the server corrupts, and a function that downloads CONTENT and returns its path.
DOWNLOADS = {
    "gguf": ("tiny.gguf", lambda: fetch_weights("/q4/tiny.gguf")),
    "safetensors": ("model.safetensors", fetch_weights),
    "embedder": ("model.safetensors", load_embedder),
    "embedder configuration": ("modules.json", load_embedder),
    "dataset": ("pinned.jsonl", lambda: fetch_asset(PinnedAsset, "/pinned.jsonl")),
    "dataset on the hub": ("pinned.csv", lambda: fetch_asset(HubAsset, HUB_ASSET_PATH)),
    "server": (".tar.bz2", lambda: Path(install.find_program("fake-server", SETTINGS, SILENT_PROGRESS))),
}
ONE_KIND_PER_CLIENT = ["gguf", "dataset", "dataset on the hub", "server"]


def redirect_downloads(monkeypatch, url):
    redirect_hub(monkeypatch, url, get_cache_directory().with_name("hub"))
    monkeypatch.setattr(conda, "_CHANNEL", f"{url}/channel")


@pytest.fixture(autouse=True)
def origin(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr("time.sleep", lambda _: None)  # between retries
    monkeypatch.setitem(install._PACKAGES, "fake-server", ("fake-server", "1"))
    monkeypatch.setitem(sys.modules, "sentence_transformers", SimpleNamespace(SentenceTransformer=FakeTransformer))
    monkeypatch.setattr(
        convert,
        "convert_safetensors",
        lambda files, _, target, *__: target.write_bytes(files["model.safetensors"].read_bytes()),
    )
    with serve_files() as origin:
        files = {"model.safetensors": CONTENT, "modules.json": POOLING, "q4/tiny.gguf": CONTENT}
        origin.files = build_hub_files(MODEL_CONFIG_FILES | files)
        origin.files |= {
            "/pinned.jsonl": CONTENT,
            HUB_ASSET_PATH: CONTENT,
            **build_single_package_channel("fake-server", CONTENT),
        }
        redirect_downloads(monkeypatch, origin.url)
        huggingface_hub.close_session()  # the session caches the proxy settings
        yield origin
        huggingface_hub.close_session()


def is_corrupt_copy(path, content):
    actual_content = path.read_bytes()
    return len(actual_content) == len(content) and actual_content != content


@pytest.mark.parametrize("fault", ["cut", "wrong"])
@pytest.mark.parametrize("kind", DOWNLOADS)
def test_a_faulty_download_is_rejected_and_not_cached_and_the_next_run_recovers(origin, tmp_path, kind, fault):
    file, fetch = DOWNLOADS[kind]
    origin.faults = {file: fault}
    with pytest.raises(ModelevalError, match=r"could not be (downloaded|installed)|(hash|SHA-256) differs"):
        fetch()
    cached_files = filter(Path.is_file, tmp_path.rglob("*"))
    assert [path for path in cached_files if is_corrupt_copy(path, CONTENT) or is_corrupt_copy(path, POOLING)] == []

    origin.faults = {}
    assert fetch().read_bytes() == CONTENT
    origin.requests.clear()
    assert (fetch().read_bytes(), origin.requests) == (CONTENT, [])


@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_a_hub_timeout_of_years_still_downloads(monkeypatch, name):
    monkeypatch.setattr(huggingface_hub.constants, name, 10**9)
    assert fetch_weights("/q4/tiny.gguf").read_bytes() == CONTENT


def corrupt_cached_file(name):
    path = hub.find_cached_hub_file(REPO, name)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    os.utime(path, (1, 1))  # the clock may not have ticked since the download


def test_a_gguf_that_is_corrupt_in_the_cache_is_reported_and_replaced():
    fetch_weights("/q4/tiny.gguf")
    corrupt_cached_file("q4/tiny.gguf")
    with pytest.raises(OptInRequiredError, match="is corrupt in the Hugging Face cache"):
        fetch_weights("/q4/tiny.gguf", allows_download=False)
    assert fetch_weights("/q4/tiny.gguf").read_bytes() == CONTENT


def test_an_embedder_never_loads_with_a_changed_file_and_an_edit_is_preserved():
    load_embedder()
    corrupt_cached_file("modules.json")
    edited = hub.find_cached_hub_file(REPO, "modules.json").read_bytes()
    for offline in (True, False):
        with pytest.raises(RunError, match=r"modules\.json is corrupt"):
            load_embedder(SETTINGS.model_copy(update={"offline": offline}))
    assert hub.find_cached_hub_file(REPO, "modules.json").read_bytes() == edited


def test_a_source_directory_with_a_dangling_link_is_reported(tmp_path):
    (tmp_path / "model.safetensors").symlink_to("absent")
    with pytest.raises(RunError, match=r"model\.safetensors cannot be read"):
        resolve_weights(Candidate(tag="a", name="a", source=str(tmp_path)), True, SETTINGS, SILENT_PROGRESS)


def test_an_install_that_was_interrupted_is_repeated():
    program = DOWNLOADS["server"][1]()
    (program.parents[1] / ".complete").unlink()
    for path in get_cache_directory("servers").rglob("bin/fake-server"):
        path.write_bytes(CONTENT[:9])
    assert DOWNLOADS["server"][1]().read_bytes() == CONTENT


@pytest.mark.parametrize(("kind", "file"), [("gguf", REPO), ("server", "repodata.json"), ("server", ".tar.bz2")])
def test_a_source_that_never_responds_times_out(origin, monkeypatch, kind, file):
    monkeypatch.setattr(hub, "_LISTING_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(conda, "_STALL_TIMEOUT_SECONDS", 0.3)
    origin.faults = {file: "silent"}
    with pytest.raises(RunError, match=r"timed out|no progress"):
        DOWNLOADS[kind][1]()


@pytest.mark.parametrize("kind", ["safetensors", "dataset"])
def test_a_full_cache_is_reported(monkeypatch, kind):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", raise_disk_full)
        with pytest.raises(ModelevalError, match=r"No space left on device.*set MODELEVAL_CACHE_DIR"):
            DOWNLOADS[kind][1]()
    assert DOWNLOADS[kind][1]().read_bytes() == CONTENT


@pytest.mark.parametrize("kind", ONE_KIND_PER_CLIENT)
def test_a_download_goes_through_the_proxy(origin, monkeypatch, closed_port, kind):
    redirect_downloads(monkeypatch, f"http://127.0.0.1:{closed_port}")
    monkeypatch.setenv("http_proxy", origin.url)
    assert DOWNLOADS[kind][1]().read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("kind", "proxy", "cause"),
    [
        *((kind, "http://me:hunter2", "refused") for kind in ONE_KIND_PER_CLIENT),
        # These cannot be parsed, and the libraries quote them.
        *((kind, proxy, "") for kind in ("gguf", "dataset") for proxy in ("odd://me:hunter2", "http://me:hunter2#x")),
    ],
)
def test_an_unreachable_proxy_is_reported_without_its_password(monkeypatch, caplog, closed_port, kind, proxy, cause):
    monkeypatch.setenv("http_proxy", f"{proxy}@127.0.0.1:{closed_port}")
    with pytest.raises(ModelevalError, match=rf"{cause}.*the proxy 127\.0\.0\.1:{closed_port}") as failure:
        DOWNLOADS[kind][1]()
    assert "hunter2" not in f"{failure.value}{caplog.text}"


@pytest.mark.parametrize("name", ["../../out.json", "{directory}/out.json", "..\\out.json"])
def test_a_hub_file_that_would_escape_its_directory_is_rejected(origin, tmp_path, name):
    origin.files = build_hub_files({"model.safetensors": CONTENT, name.format(directory=tmp_path): POOLING})
    with pytest.raises(RunError, match="would be written outside its directory"):
        load_embedder()
    assert len(origin.requests) == 1


@pytest.mark.parametrize(
    ("file", "cause"),
    [("/q4/tinny.gguf", "did you mean 'q4/tiny.gguf'?"), ("", f"name a file, as in hf://{REPO}/q4/tiny.gguf")],
)
def test_a_wrong_source_is_reported_with_the_available_files(origin, file, cause):
    origin.files = build_hub_files({"q4/tiny.gguf": CONTENT})
    with pytest.raises(RunError) as failure:
        fetch_weights(file)
    assert cause in str(failure.value)
    origin.files = {}
    with pytest.raises(RunError, match=f"{REPO} could not be downloaded.*404"):
        fetch_weights(file)


@pytest.mark.parametrize("are_bars_disabled", [False, True])
def test_a_hub_download_reports_its_bytes_and_prints_nothing_itself(monkeypatch, capfd, are_bars_disabled):
    monkeypatch.setattr(
        sys.modules["huggingface_hub.utils.tqdm"], "are_progress_bars_disabled", lambda _: are_bars_disabled
    )
    completed_bytes = []
    progress = SimpleNamespace(show_bar=lambda *_, **__: contextlib.nullcontext(completed_bytes.append))
    hub.download_from_hub(REPO, lambda _: ["modules.json", "q4/tiny.gguf"], progress)
    assert completed_bytes == [len(POOLING), len(POOLING) + len(CONTENT)]
    assert capfd.readouterr() == ("", "")
