"""The HTTP client's deadlines, size limits and connection pool."""

import contextlib
import itertools
import json
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest
from fake_server import serve_handler
from hypothesis import given
from hypothesis import strategies as st

from pytest_modeleval.backends.http.body import split_lines
from pytest_modeleval.backends.http.client import HttpClient
from pytest_modeleval.core.errors import RunError

STATUS_OK = b"HTTP/1.1 200 OK\r\n"


@contextlib.contextmanager
def serve_bytes(prefix, generate_chunks):
    """Yield the URL of a server that responds to every request with `prefix` and then `generate_chunks()`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with contextlib.suppress(ConnectionError):
                for chunk in itertools.chain([prefix], generate_chunks()):
                    self.wfile.write(chunk)

        do_POST = do_GET

    with serve_handler(Handler) as server:
        yield server.url


@pytest.fixture
def stepping_clock(monkeypatch):
    """Advance the clock of deadlines by one second whenever it is read."""
    readings = itertools.count()
    clock = SimpleNamespace(monotonic=lambda: next(readings))
    monkeypatch.setattr("pytest_modeleval.backends.http.deadline.time", clock)


@pytest.mark.usefixtures("stepping_clock")
@pytest.mark.parametrize(
    ("prefix", "repeated_chunk"),
    [
        (STATUS_OK + b"X-Header: ", b"x"),
        (STATUS_OK + b"\r\n", b" "),
        (STATUS_OK + b"Transfer-Encoding: chunked\r\n\r\n", b"0"),
        (STATUS_OK + b"\r\n", b'{"status": "pulling", "completed": 5}\n'),
        (b"HTTP/1.1 500 Oh\r\n\r\n", b"x"),
    ],
    ids=["header", "body", "chunk-size", "stalled-pull", "error"],
)
@pytest.mark.parametrize(
    "send_request",
    [lambda http: http.request_json("/"), lambda http: list(http.stream_json("/", {}))],
    ids=["json", "stream"],
)
def test_a_slow_endless_response_exceeds_the_deadline(prefix, repeated_chunk, send_request):
    def generate_chunks():
        while True:
            time.sleep(0.001)  # so that the response stays below the size limits
            yield repeated_chunk

    with serve_bytes(prefix, generate_chunks) as url, pytest.raises(RunError, match="finish its response within 20 s"):
        send_request(HttpClient(url, 10))


@pytest.mark.usefixtures("stepping_clock")
def test_a_download_that_makes_progress_has_no_deadline():
    line_received = threading.Semaphore(0)

    def generate_lines():
        for byte_count in range(100):
            yield b'{"completed": %d}\n' % byte_count
            line_received.acquire(timeout=30)  # so that each line takes one read, and one second of the clock

    with serve_bytes(STATUS_OK + b"\r\n", generate_lines) as url:
        line_count = 0
        for _ in HttpClient(url, 10).stream_json("/", {}):
            line_count += 1
            line_received.release()
    assert line_count == 100


def generate_gzip_zeros():
    compressor = zlib.compressobj(1, wbits=31)
    yield compressor.compress(b"0" * (1 << 20)) + compressor.flush(zlib.Z_FULL_FLUSH)
    # After a full flush a block is self-contained, so it can be repeated.
    yield from itertools.repeat(compressor.compress(b"0" * (1 << 20)) + compressor.flush(zlib.Z_FULL_FLUSH))


MEMORY_LIMITED_CLIENT = """
import resource, sys
from pytest_modeleval.backends.http.client import HttpClient
from pytest_modeleval.backends.ollama.chat import stream_chat
from pytest_modeleval.core.chat import Request
from pytest_modeleval.core.errors import RunError

resource.setrlimit(resource.RLIMIT_DATA, (600 << 20, 600 << 20))
request = Request([], frozendict(), 10, stops_loops=True)
for url in sys.argv[1:]:
    http = HttpClient(url, 60)
    for send_request in (lambda: http.request_json("/"), lambda: stream_chat(http, {}, request, bool)):
        try:
            send_request()
        except RunError as error:
            print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
def test_an_oversized_response_is_rejected_within_a_memory_limit():
    frame = json.dumps({"message": {"content": "word " * 20_000}}).encode() + b"\n"
    with (
        serve_bytes(STATUS_OK + b"Content-Encoding: gzip\r\n\r\n", generate_gzip_zeros) as one_line_url,
        serve_bytes(STATUS_OK + b"\r\n", lambda: itertools.repeat(frame)) as many_lines_url,
    ):
        command = [sys.executable, "-c", MEMORY_LIMITED_CLIENT, one_line_url, many_lines_url]
        messages = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.splitlines()
    causes = "over 256 MiB", "over 16 MiB", "over 256 MiB", "exceeded 2,000,000 characters"
    assert [cause in message for cause, message in zip(causes, messages, strict=True)] == [True] * 4


@given(st.binary(), st.lists(st.integers(0, 50)))
def test_lines_do_not_depend_on_chunk_boundaries(content, offsets):
    chunks = [content[start:end] for start, end in itertools.pairwise([0, *sorted(offsets), None])]
    assert list(split_lines(chunks)) == content.split(b"\n")


@contextlib.contextmanager
def serve_connection_ids(concurrency):
    """Yield a client of a server that waits for `concurrency` requests, and responds with the id of each connection.

    Like llama-server, the server does not announce that it will close a connection.
    """
    barrier, connection_ids = threading.Barrier(concurrency), itertools.count()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def setup(self):
            super().setup()
            self.content = b'{"id": %d}' % next(connection_ids)

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            barrier.wait(30)
            self.wfile.write(STATUS_OK + b"Content-Length: %d\r\n\r\n%s" % (len(self.content), self.content))
            self.close_connection = False

    with serve_handler(Handler) as server, contextlib.closing(HttpClient(server.url, 30)) as http:
        server.socket.listen(concurrency + 1)
        yield http


def get_connection_id(http, *, keep_alive):
    (response,) = http.stream_json("/", {}, keep_alive=keep_alive)
    return response["id"]


@pytest.mark.parametrize(("keep_alive", "expected_count"), [(True, 64), (False, 128)])
def test_64_concurrent_requests_reuse_connections_only_with_keep_alive(keep_alive, expected_count):
    with serve_connection_ids(64) as http, ThreadPoolExecutor(64) as executor:
        connection_ids = set()
        for _ in range(2):
            connection_ids.update(executor.map(lambda _: get_connection_id(http, keep_alive=keep_alive), range(64)))
    assert len(connection_ids) == expected_count


def test_a_request_without_keep_alive_neither_uses_nor_clears_the_pool():
    with serve_connection_ids(1) as http:
        connection_ids = [get_connection_id(http, keep_alive=keep_alive) for keep_alive in (True, False, True, False)]
    assert connection_ids == [0, 1, 0, 2]
