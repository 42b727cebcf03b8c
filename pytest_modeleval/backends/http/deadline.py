"""A deadline for a complete response. The timeout of `requests` is per read, so a slow, endless body never hits it."""

import functools
import http.client
import io
import time
from contextvars import ContextVar
from typing import Any, override

import requests


class DeadlineExceededError(Exception):
    """A response was still incomplete at its deadline."""


class Deadline:
    """Expires `seconds` after the request has been sent, so that an upload does not count."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.renew()

    def renew(self) -> None:
        """Set the expiry to `seconds` from now."""
        self._expiry_time = time.monotonic() + self.seconds

    def raise_if_expired(self) -> None:
        """Raise DeadlineExceededError if the expiry has passed."""
        if time.monotonic() > self._expiry_time:
            raise DeadlineExceededError


_current_deadline: ContextVar[Deadline] = ContextVar("current_deadline")


class DeadlineAdapter(requests.adapters.HTTPAdapter):
    """Checks the deadline before each socket read, because headers and chunk sizes can also arrive byte by byte.

    Requests to one URL must have the same options: its pool and request target are cached, which saves CPU time.
    """

    def __init__(self, pool_maxsize: int) -> None:
        super().__init__(pool_maxsize=pool_maxsize)
        self._pool_by_url: dict[str | None, Any] = {}
        self._target_by_url: dict[str | None, str] = {}

    def send_with_deadline(
        self, deadline: Deadline, request: requests.PreparedRequest, **options: Any
    ) -> requests.Response:
        """Send `request` with the `options` of `send`. Reading its response raises once `deadline` has expired."""
        _current_deadline.set(deadline)
        return self.send(request, **options)

    @override
    def get_connection_with_tls_context(self, request: requests.PreparedRequest, *args: Any, **options: Any) -> Any:
        pool: Any = self._pool_by_url.get(request.url)
        if not pool:
            pool = super().get_connection_with_tls_context(request, *args, **options)
            pool.ConnectionCls = _create_connection_class(type(pool).ConnectionCls)
            self._pool_by_url[request.url] = pool
        return pool

    @override
    def request_url(self, request: requests.PreparedRequest, proxies: Any) -> str:
        if request.url not in self._target_by_url:
            self._target_by_url[request.url] = super().request_url(request, proxies)
        return self._target_by_url[request.url]

    @override
    def close(self) -> None:
        self._pool_by_url.clear()
        super().close()


@functools.cache
def _create_connection_class(base_class: type) -> type:
    return type(base_class.__name__, (base_class,), {"response_class": _DeadlineResponse})


class _DeadlineResponse(http.client.HTTPResponse):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.fp = io.BufferedReader(_DeadlineReader(self.fp.detach(), _current_deadline.get()))


class _DeadlineReader(io.RawIOBase):
    def __init__(self, socket: Any, deadline: Deadline) -> None:
        self._socket = socket
        self._deadline = deadline
        deadline.renew()

    @override
    def readable(self) -> bool:
        return True

    @override
    def readinto(self, buffer: Any) -> Any:
        self._deadline.raise_if_expired()
        return self._socket.readinto(buffer)

    @override
    def close(self) -> None:
        self._socket.close()
        super().close()
