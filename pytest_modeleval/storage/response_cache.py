"""Cache keys and entries for replies, and for the information about a model that the keys depend on."""

import functools
import json
import os
from collections.abc import Collection
from dataclasses import dataclass
from importlib.metadata import version
from typing import Literal, Self, get_args

from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.config.settings import Settings
from pytest_modeleval.core.chat import Reply, Request, ToolCall
from pytest_modeleval.core.hardware_info import HardwareInfo
from pytest_modeleval.core.hashing import compute_cache_key
from pytest_modeleval.core.model_info import ModelIdentity
from pytest_modeleval.storage.cache import Cache
from pytest_modeleval.system import gpu
from pytest_modeleval.system.host import get_cpu_name

#: How a request was sent. `sequential`: one at a time, in the order of a run without cached replies. `isolated`: with
#: an empty prompt cache. `unordered`: concurrently, or after other replies came from the cache.
type RequestMode = Literal["sequential", "isolated", "unordered"]
ALL_REQUEST_MODES: frozenset[RequestMode] = frozenset(get_args(RequestMode.__value__))
# These fields do not change which request a reply answers. The entry records isolation and loop detection instead.
_UNKEYED_REQUEST_FIELDS = dict.fromkeys(("isolated", "stops_loops", "explicit_parameters"))


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What one load reported about a model. The latest is cached, so that a fully cached run needs no load."""

    identity: ModelIdentity
    hardware: HardwareInfo
    #: A hash of everything but the request that determines a reply; None if the weights have no digest.
    cache_scope: str | None = None


@dataclass(frozen=True, slots=True, repr=False)
class CacheEntry:
    """A cached reply, with how and in which run it was requested."""

    reply: Reply
    request_mode: RequestMode
    run_id: str

    def to_bytes(self) -> bytes:
        """Serialize the entry without the reply's timings."""
        return json.dumps([self.reply.clear_timings(), self.request_mode, self.run_id], default=vars).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Deserialize the output of `to_bytes`."""
        reply_fields, request_mode, run_id = json.loads(data)
        reply_fields["tool_calls"] = tuple(ToolCall(**call) for call in reply_fields["tool_calls"])
        return cls(Reply(**reply_fields), request_mode, run_id)


class ResponseCache:
    """Reads and writes the cached replies of the model that `model_info` describes.

    `store` is None for a private task, of which nothing may be stored.
    """

    def __init__(self, store: Cache | None, settings: Settings, candidate: Candidate, model_info: ModelInfo) -> None:
        self.model_info = model_info
        self._store = store
        self._settings = settings
        identity = model_info.identity
        self._run_scope = settings.run_id, candidate.name, (identity.url, identity.server_version, identity.template)

    def compute_key(self, request: Request, repeat: int = 0, owner: object = None) -> bytes:
        """Return the key of `request` in repeat number `repeat`.

        If the model has no digest, the key is valid only for the same `owner` in the same run, after it is resumed.
        """
        scope = self.model_info.cache_scope or (*self._run_scope, owner)
        return compute_cache_key(scope, repeat, vars(request) | _UNKEYED_REQUEST_FIELDS)

    def get_entry(self, key: bytes, reusable_modes: Collection[RequestMode]) -> CacheEntry | None:
        """Return the entry for `key`, if this run may reuse it and its request mode is in `reusable_modes`."""
        if not (self._store and (self.model_info.cache_scope or self._settings.resume)):
            return None
        data = self._store.get(key)
        if not data:
            return None
        entry = CacheEntry.from_bytes(data)
        is_readable = self._settings.allows_cache_reads or entry.run_id == self._settings.run_id
        return entry if is_readable and entry.request_mode in reusable_modes else None

    def put_entry(self, key: bytes, reply: Reply, request_mode: RequestMode) -> None:
        """Store `reply`, which was requested in `request_mode`, under `key`."""
        if self._store:
            self._store.put((key, CacheEntry(reply, request_mode, self._settings.run_id).to_bytes()))


def compute_model_cache_key(signature: object, candidate: Candidate, gpu_uuid: str | None) -> bytes:
    """Return the key of everything that is known about a model before it is loaded.

    `signature` comes from the backend. `gpu_uuid` is the only GPU that the model may use, if it is restricted to one.
    """
    machine = get_cpu_name(), os.cpu_count(), gpu.describe_gpus(gpu_uuid), gpu.get_driver_version()
    return compute_cache_key(_get_package_version(), candidate.backend, signature, candidate.num_ctx, machine)


def save_model_info(store: Cache, key: bytes, identity: ModelIdentity, hardware: HardwareInfo) -> ModelInfo:
    """Store and return the `ModelInfo` of a load. `key` comes from `compute_model_cache_key`."""
    model_fields = identity.digest, identity.server_version, identity.template
    hardware_fields = hardware.accelerator, hardware.on_gpu, hardware.gpu_fraction, hardware.num_ctx
    cache_scope = compute_cache_key(key.hex(), model_fields, hardware_fields).hex()
    model_info = ModelInfo(identity=identity, hardware=hardware, cache_scope=cache_scope)
    store.put((key, json.dumps(model_info, default=vars).encode()))
    return model_info


def load_model_info(store: Cache, key: bytes) -> ModelInfo | None:
    """Return what `save_model_info` last stored under `key`, or None."""
    data = store.get(key)
    if not data:
        return None
    fields = json.loads(data)
    return ModelInfo(
        identity=ModelIdentity(**fields["identity"]),
        hardware=HardwareInfo(**fields["hardware"]),
        cache_scope=fields["cache_scope"],
    )


@functools.cache
def _get_package_version() -> str:
    """Return the version, which is in every key because another release may encode requests or replies differently."""
    return version("pytest-modeleval")
