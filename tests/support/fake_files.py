"""Files on loopback, as Hugging Face, a conda channel or a plain server has them. It answers as a proxy too."""

import contextlib
import hashlib
import io
import json
import tarfile
import threading
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import huggingface_hub.hf_api
from fake_server import serve_handler

REPO = "someone/model"
COMMIT = "c" * 40
RELEASE_API_PATH = "/repos/ggml-org/llama.cpp/releases/tags/b9222"
#: What a safetensors model needs beside its weights to pass the check before an import.
MODEL_CONFIG_FILES = {
    "config.json": b'{"architectures": ["LlamaForCausalLM"]}',
    "tokenizer.json": b"{}",
    "tokenizer_config.json": b'{"chat_template": "{{ messages }}"}',
}


@contextlib.contextmanager
def serve_files():
    with serve_handler(_Handler) as server:
        server.files = {}  # path: content
        server.faults = {}  # the end of a path: "cut", "wrong" or "silent"
        server.closing = threading.Event()
        yield server
        server.closing.set()


def build_hub_files(files, repo=REPO):
    listing = {"id": repo, "siblings": [{"rfilename": name} for name in files]}
    served = {f"/{repo}/resolve/main/{name}": content for name, content in files.items()}
    return served | {f"/api/models/{repo}": json.dumps(listing).encode()}


def redirect_hub(monkeypatch, url, cache_directory):
    """Make this process use the hub at `url`. Its library reads its variables only as it is imported."""
    constants = huggingface_hub.constants
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache_directory))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)


def build_single_package_channel(name, program):
    """One package, of version 1, which holds bin/NAME."""
    return build_channel([({"name": name, "version": "1", "build": "0"}, {f"bin/{name}": program})])


def build_channel(packages):
    """Return the files of a conda channel. Each of `packages` is its index entry and its files by path."""
    files, listing = {}, {}
    for index, contents in packages:
        index = {"build_number": 0, "depends": [], "subdir": "noarch"} | index
        paths = [
            {"_path": path, "path_type": "hardlink", "size_in_bytes": len(content), "sha256": sha256(content)}
            for path, content in contents.items()
        ]
        metadata = {"info/index.json": index, "info/paths.json": {"paths_version": 1, "paths": paths}}
        archive = build_tar({path: json.dumps(value).encode() for path, value in metadata.items()} | contents, "bz2")
        name = "{name}-{version}-{build}.tar.bz2".format(**index)
        files[f"/channel/noarch/{name}"] = archive
        listing[name] = index | {"size": len(archive), "sha256": sha256(archive)}
    return files | {"/channel/noarch/repodata.json": json.dumps({"packages": listing}).encode()}


def build_tar(members, compression):
    """Return an archive of executable files, from their content by path."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=f"w:{compression}") as archive:
        for path, content in members.items():
            member = tarfile.TarInfo(path)
            member.size, member.mode = len(content), 0o755
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def build_release(base_url, archives):
    """Return the files of llama.cpp's release b9222 as GitHub serves them. `archives` is by platform."""
    files, assets = {}, []
    for platform, content in archives.items():
        name = f"llama-b9222-bin-{platform}.tar.gz"
        path = f"/ggml-org/llama.cpp/releases/download/b9222/{name}"
        files[path] = content
        digest = f"sha256:{sha256(content)}"
        assets.append({"name": name, "size": len(content), "digest": digest, "browser_download_url": base_url + path})
    return files | {RELEASE_API_PATH: json.dumps({"tag_name": "b9222", "assets": assets}).encode()}


def sha256(content):
    return hashlib.sha256(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.server.requests.append((self.command, self.path))
        path = urlsplit(self.path).path
        content = self.server.files.get(path, b"")
        fault = next((fault for end, fault in self.server.faults.items() if path.endswith(end)), None)
        if fault == "silent":
            self.server.closing.wait()
            return b""
        is_large = path.endswith((".gguf", ".safetensors"))
        etag = sha256(content) if is_large else hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()
        self.send_response(200 if content else 404)
        for name, value in {"Content-Length": len(content), "ETag": f'"{etag}"', "X-Repo-Commit": COMMIT}.items():
            self.send_header(name, str(value))
        self.end_headers()
        middle = len(content) // 2
        if fault == "wrong":
            return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
        return content[:middle] if fault == "cut" else content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())
