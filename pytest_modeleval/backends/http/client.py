"""An HTTP client for JSON requests and for streams of JSON objects."""

import json
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from typing import IO, Any

import requests
import urllib3

from pytest_modeleval.backends.http.body import (
    MAX_BODY_BYTES,
    MAX_LINE_BYTES,
    MIB,
    ResponseTooLargeError,
    join_chunks,
    read_chunks,
    split_lines,
)
from pytest_modeleval.backends.http.deadline import Deadline, DeadlineAdapter, DeadlineExceededError
from pytest_modeleval.backends.http.errors import ServerError, extract_error_message, make_http_error
from pytest_modeleval.backends.http.retry import call_with_retries, parse_retry_after
from pytest_modeleval.core.errors import RunError, TransientError
from pytest_modeleval.core.secrets import Secret, mask_key, mask_key_in_reply, read_api_key
from pytest_modeleval.core.urls import is_loopback

__tracebackhide__ = True  # pytest would show the locals of these frames, and a server can echo the API key

_MAX_POOLED_CONNECTIONS = 64
# A stream's deadline is one timeout, plus one for each of this many tokens in `max_tokens`.
_TOKENS_PER_TIMEOUT = 100
_PROBE_TIMEOUT_SECONDS = 2
_SSE_METADATA_PREFIXES = (b":", b"event:", b"id:", b"retry:")


class HttpClient:
    """A thread-safe client for the server at `url`. Every failure of a request is raised as RunError.

    `timeout_seconds` limits each read. The API key in the environment variable `key_env` is sent in `key_header`.
    `connection_hint` is appended to the message of a connection error, and the text from `read_log_tail` to that of
    any server failure.
    """

    def __init__(
        self,
        url: str,
        timeout_seconds: float,
        connection_hint: str = "",
        key_env: str | None = None,
        key_header: str = "Authorization",
        headers: Mapping[str, str] = frozendict(),
        read_log_tail: Callable[[], str] = str,
    ) -> None:
        self.url = url
        #: Whether any request has exceeded the timeout or its deadline.
        self.has_timed_out = False
        self._timeout_seconds = timeout_seconds
        self._connection_hint = connection_hint
        self._read_log_tail = read_log_tail
        self._key_env = key_env
        self._key_header = key_header
        self._key = read_api_key(key_env) if key_env else None
        self._session = requests.Session()
        self._session.trust_env = not is_loopback(url)  # proxy variables would apply to loopback too
        self._session.headers.update(headers)
        if self._key:
            self._session.auth = self._add_key_header
        self._pooled_adapter = DeadlineAdapter(pool_maxsize=_MAX_POOLED_CONNECTIONS)
        self._templates: dict[tuple[str, str], tuple[requests.PreparedRequest, Mapping[str, Any]]] = {}

    def request_json(self, path: str, body: object = None) -> dict[str, Any]:
        """Call `request_json_once` with retries. The request must be safe to repeat."""
        return call_with_retries(lambda: self.request_json_once(path, body))

    def request_json_once(self, path: str, body: object = None) -> dict[str, Any]:
        """GET `path`, or POST `body` to it, and return the parsed response."""
        with self._send_request("GET" if body is None else "POST", path, body) as response:
            return self._parse_object(join_chunks(read_chunks(response), MAX_BODY_BYTES), path)

    def get_optional_json(self, path: str) -> dict[str, Any]:
        """GET `path`, which only some servers provide. Return {} for an error response; raise for no response."""

        def get_json() -> dict[str, Any]:
            with suppress(ServerError):
                return self.request_json_once(path)
            return {}

        return call_with_retries(get_json)

    def upload_file(self, path: str, file: IO[bytes]) -> None:
        """POST the content of `file` to `path`."""
        with self._send_request("POST", path, file=file):
            pass

    def stream_json(
        self, path: str, body: object, max_tokens: int | None = None, *, keep_alive: bool = True
    ) -> Generator[dict[str, Any]]:
        """POST `body` to `path`, and yield each object of the response, which is NDJSON or server-sent events.

        `max_tokens` determines the deadline. Without it, each line that differs from the previous one renews the
        deadline. With `keep_alive=False`, the request has a new connection, which no other request reuses.
        """
        timeout_count = 1 + (max_tokens or _TOKENS_PER_TIMEOUT) / _TOKENS_PER_TIMEOUT
        deadline = Deadline(timeout_count * self._timeout_seconds)
        with self._send_request("POST", path, body, deadline=deadline, keep_alive=keep_alive) as response:
            lines = map(self._sanitize_line, split_lines(read_chunks(response)))
            previous_line = b""
            for line in lines:
                if line == b"{":  # the response is one indented object, not a stream
                    line += join_chunks(lines, MAX_LINE_BYTES)
                line = line.removeprefix(b"data:").strip()
                if line and line != b"[DONE]" and not line.startswith(_SSE_METADATA_PREFIXES):
                    if not max_tokens and line != previous_line:
                        deadline.renew()
                    previous_line = line
                    yield self._parse_object(line, path)

    def mask_api_key(self, text: str) -> str:
        """Return the model output `text` with this client's API key masked."""
        return mask_key_in_reply(text, self._key)

    def make_stream_error(self, description: str) -> TransientError:
        """Return the error for a stream that ended early. In its message, `description` follows the URL."""
        message = f"{self.url} {description}"
        return TransientError(message + self._read_log_tail()).with_redacted_message(message)

    def close(self) -> None:
        """Close the pooled connections. A later request opens a new one."""
        self._pooled_adapter.close()

    def _add_key_header(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        scheme = "Bearer " if self._key_header == "Authorization" else ""
        request.headers[self._key_header] = Secret(f"{scheme}{self._key}")
        return request

    def _sanitize_line(self, line: bytes) -> bytes:
        if self._key:
            line = self.mask_api_key(line.decode("latin-1")).encode("latin-1")  # latin-1 preserves every byte
        return line.strip()

    def _get_template(self, method: str, path: str) -> tuple[requests.PreparedRequest, Mapping[str, Any]]:
        """Return a request without a body, and its options. They are cached, which saves a third of the CPU time."""
        if (method, path) not in self._templates:
            request = self._session.prepare_request(requests.Request(method, self.url + path))
            options = self._session.merge_environment_settings(request.url, {}, True, None, None)
            self._templates[method, path] = request, options
        return self._templates[method, path]

    def _open_adapter(self, keep_alive: bool) -> AbstractContextManager[DeadlineAdapter]:
        """Without `keep_alive`, bypass the shared pool: the server may be closing a connection that was used before."""
        return nullcontext(self._pooled_adapter) if keep_alive else closing(DeadlineAdapter(pool_maxsize=1))

    @contextmanager
    def _send_request(
        self,
        method: str,
        path: str,
        body: object = None,
        file: IO[bytes] | None = None,
        *,
        deadline: Deadline | None = None,
        keep_alive: bool = True,
    ) -> Iterator[requests.Response]:
        deadline = deadline or Deadline(2 * self._timeout_seconds)
        try:
            template, options = self._get_template(method, path)
            request = template.copy()
            request.prepare_body(file, None, body)
            if not keep_alive:
                request.headers["Connection"] = "close"
            with (
                self._open_adapter(keep_alive) as adapter,
                adapter.send_with_deadline(deadline, request, timeout=self._timeout_seconds, **options) as response,
            ):
                if response.status_code >= 300:
                    retry_after = parse_retry_after(response.headers)
                    raise self._make_server_error(
                        path, response.status_code, _read_error_message(response), retry_after
                    )
                yield response
        except DeadlineExceededError:
            raise self._record_timeout(f"did not finish its response within {deadline.seconds:g} s") from None
        except ResponseTooLargeError as error:
            message = (
                f"{self.url}{path} sent over {error.limit_bytes // MIB} MiB in one line or body; check the backend"
            )
            raise RunError(message).with_redacted_message() from None
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise self._make_connection_error(error) from None

    def _record_timeout(self, description: str) -> RunError:
        """Set `has_timed_out`, and return the error to raise."""
        self.has_timed_out = True
        message = f"{self.url} {description}; if it is slow, raise --modeleval-timeout"
        return RunError(message + self._read_log_tail()).with_redacted_message(message)

    def _make_connection_error(self, error: Exception) -> RunError:
        causes = list(_walk_causes(error))
        reason = (getattr(causes[-1], "strerror", None) or "the connection was closed").lower()
        if isinstance(error, requests.exceptions.ProxyError):  # its message can contain the proxy's password
            message = f"{self.url}: the proxy that the environment names failed ({reason}); list the host in NO_PROXY"
            return TransientError(message).with_redacted_message()
        if any(isinstance(cause, TimeoutError) for cause in causes):
            return self._record_timeout(f"sent nothing for {self._timeout_seconds:g} s")
        summary = f"{self.url}: {reason}."
        message = f"{summary} {self._connection_hint}".strip()
        return TransientError(message + self._read_log_tail()).with_redacted_message(summary)

    def _make_server_error(self, path: str, status: int, message: str, retry_after: float | None = None) -> ServerError:
        masked_message = mask_key(message, self._key)
        return make_http_error(self.url + path, status, masked_message, self._key_env, retry_after, self._read_log_tail)

    def _parse_object(self, content: bytes | bytearray, path: str) -> dict[str, Any]:
        try:
            parsed = json.loads(content)
        except ValueError, RecursionError:
            parsed = None
        if not isinstance(parsed, dict):
            raise ServerError(f"{self.url}{path} did not respond with JSON; check the URL and the backend")
        if message := extract_error_message(parsed):
            raise self._make_server_error(path, 200, message)
        return parsed


def is_reachable(url: str, path: str, key_env: str | None = None) -> bool:
    """Return whether one GET of `path` at `url`, with the API key in `key_env`, succeeds within a short timeout."""
    with closing(HttpClient(url, _PROBE_TIMEOUT_SECONDS, key_env=key_env)) as http, suppress(RunError):
        http.request_json_once(path)
        return True
    return False


def _read_error_message(response: requests.Response) -> str:
    text = join_chunks(read_chunks(response), MAX_LINE_BYTES).decode(errors="replace").strip()
    try:
        body = json.loads(text)
        # Serialized again, so that no escape sequence hides the API key from masking.
        return extract_error_message(body) or json.dumps(body, ensure_ascii=False)
    except ValueError, RecursionError:
        return text


def _walk_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
