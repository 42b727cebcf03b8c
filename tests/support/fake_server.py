"""A model server on loopback that speaks Ollama's, OpenAI's and Anthropic's protocols, from a script."""

import contextlib
import itertools
import json
import operator
import sys
import threading
import time
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MIB = 1 << 20


@dataclass
class ScriptedResponse:
    """One scripted response to a chat request."""

    text: str | list[str] = "ok"  # a list is sent as one chunk for each item
    thinking: str = ""
    first_token_delay_seconds: float = 0  # seconds from the first, empty frame to the first piece
    end_delay_seconds: float = 0  # seconds from the last piece to the end marker
    piece_delay_seconds: float = 0
    tokens: int = 11
    decode_seconds: float = 0.5
    prompt_tokens: int = 30
    cached_tokens: int = 0
    load_seconds: float = 0.05  # as Ollama reports it
    reason: str | None = "stop"  # None: no end marker
    error: object = None  # sent under `status`; under 200 it follows the text
    status: int = 200
    closes_connection: bool = False
    calls: tuple = ()  # (name, arguments as JSON text)
    headers: dict = field(default_factory=dict)  # sent with an error
    raw: list[bytes] | None = None  # the complete body, as chunks


@contextlib.contextmanager
def serve_handler(handler):
    """Yield a loopback server that uses `handler`, with its `url` and an empty `requests` list."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


class RunnerCache:
    """The prompt caches of an Ollama 0.40 runner with one slot. A token is a word."""

    def __init__(self, runner, environment):
        self.is_mlx = runner == "mlx"
        self.has_host_cache = self.is_mlx or environment.get("LLAMA_ARG_CACHE_RAM") != "0"
        self.has_disk_cache = self.is_mlx and environment.get("OLLAMA_KV_CACHE_DISK_SIZE") != "0"
        self.slot, self.saved = [], []

    def evaluate(self, tokens):
        """Return how many of `tokens` were cached. llama-server restores a prompt only if a quarter of it matches."""

        def count_shared(prompt):
            return sum(itertools.takewhile(bool, map(operator.eq, prompt, tokens, strict=False)))

        restorable = [prompt for prompt in self.saved if self.is_mlx or 4 * count_shared(prompt) >= len(prompt)]
        cached_count = max(map(count_shared, [self.slot, *restorable]))
        if self.has_host_cache:
            self.saved.append(tokens)
        self.slot = tokens
        return min(cached_count, len(tokens) - (4 if self.is_mlx else 1))

    def unload(self):
        self.slot, self.saved = [], self.saved if self.has_disk_cache else []


class FakeServer(ThreadingHTTPServer):
    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.installed = {"tiny:1b": {}, "small:3b": {}}
        self.version = "0.99.0"
        self.pullable = {}  # tag: size
        self.unloadable = set()
        self.loaded = set()
        self.ps = {"size": 500 * MIB, "size_vram": 0, "context_length": 4096}
        self.template = "{{ .Messages }}"
        self.shows_tools = True  # in the prompt
        self.model_info = {}
        self.judge_controls = {"A banana.": "pass", "A bicycle.": "fail"}  # the control cases
        self.vectors = {}
        self.listed = [{"id": "tiny:1b"}]
        self.timings = True  # llama-server's; else OpenAI's usage
        self.get_rejection_message = lambda body: None  # the message of a 400 response, if any
        self.script = {}  # substring of the last message: a response, a text, or a function of the body
        self.cached = None  # the prompt that the server still holds, for a script to depend on
        self.runner_cache = None  # see emulate_ollama_0_40
        self.cached_count = 0  # of the current request, for a script to depend on
        self.shown = {}  # further fields of /api/show
        self.requests = []  # (path, body)
        self.headers = []
        self.events = []  # ("load" or "unload", tag)
        self.slots = None  # the maximum of concurrent requests, if any
        self.open_chats = []
        self.concurrency_log = []  # for each chat: (its prompt, the number of open chats on its arrival)
        self._slot_condition = threading.Condition()
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def stop(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def emulate_ollama_0_40(self, runner="llamacpp", environment=()):
        """Behave like Ollama 0.40.26 started with `environment`. `runner` is llamacpp, ggml or mlx."""
        self.version = "0.40.26"
        self.runner_cache = RunnerCache(runner, dict(environment))
        details = {"format": "safetensors" if runner == "mlx" else "gguf", "family": "qwen35"}
        self.installed = {tag: {"size": 500 * MIB, "details": details | {"runner": runner}} for tag in self.installed}
        self.shown = {"details": details, "thinking": {"values": [False, "low", "high"], "default": "low"}}
        if runner == "mlx":
            self.template = "{{ .Prompt }}"
            self.shown["modelfile"] = "FROM tiny:1b\nTEMPLATE {{ .Prompt }}\nRENDERER qwen3.5\n"
            self.shown["model_info"] = {"general.architecture": "qwen35", "qwen35.context_length": 32768}
        else:  # the GGUF's own template is in use, and the Modelfile still has the placeholder
            self.template = "{% for message in messages %}{{ message.content }}{% endfor %}"
            self.shown["modelfile"] = "# FROM tiny:1b\n\nFROM /blobs/ours\nTEMPLATE {{ .Prompt }}\n"

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    def get_request_bodies(self, path):
        return [body for request_path, body in self.requests if request_path == path]

    @property
    def chats(self):
        """Requests that generate, warm-ups included."""
        return [body for _, body in self.requests if body and body.get("messages")]

    @property
    def prompts(self):
        return [body["messages"][-1]["content"] for body in self.chats]

    def set_correct_samples(self, *texts):
        """Answer `yes` to the calibration samples with `texts`, and `no` to all else."""
        self.script = {f"Text: {text}\n": "yes" for text in texts} | {"": "no"}

    @contextlib.contextmanager
    def occupy_slot(self, body):
        with self._slot_condition:
            self.open_chats.append(ticket := object())
            self.concurrency_log.append((body["messages"][-1]["content"], len(self.open_chats)))
            self._slot_condition.wait_for(lambda: ticket in self.open_chats[: self.slots])
        try:
            yield
        finally:
            with self._slot_condition:
                self.open_chats.remove(ticket)
                self._slot_condition.notify_all()

    def build_response(self, body):
        if message := self.get_rejection_message(body):
            return ScriptedResponse(status=400, error={"message": message})
        prompt = str(body["messages"][-1]["content"])
        script = self.judge_controls | self.script
        response = next((response for substring, response in script.items() if substring in prompt), ScriptedResponse())
        if body.get("cache_prompt") is False:
            self.cached = None
        if self.runner_cache:
            text = " ".join(f"<{message['role']}> {message['content']} <end>" for message in body["messages"])
            tokens = ["<bos>", *text.split(), "<assistant>"]
            self.cached_count = self.runner_cache.evaluate(tokens)
        response = response(body) if callable(response) else response
        self.cached = prompt
        response = response if isinstance(response, ScriptedResponse) else ScriptedResponse(response)
        if self.runner_cache:
            response = replace(response, prompt_tokens=len(tokens), cached_tokens=self.cached_count)
        tool_token_count = len(json.dumps(body["tools"])) // 4 if self.shows_tools and body.get("tools") else 0
        return replace(response, prompt_tokens=response.prompt_tokens and response.prompt_tokens + tool_token_count)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self._route_request(None)

    def do_POST(self):
        self._route_request(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def _route_request(self, body):
        self.server.requests.append((self.path, body))
        self.server.headers.append(dict(self.headers))
        handler = getattr(self, self.path.partition("?")[0].replace("/", "_"), None)
        if handler is None:
            self._send_json("404 page not found", 404)
        elif isinstance(reply := handler(body), dict):
            self._send_json(reply)

    def _send_json(self, value, status=200, headers=()):
        content = json.dumps(value).encode()
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def _send_stream(self, frames, prefix=b""):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", self.headers.get("Connection", "keep-alive"))
        self.end_headers()
        for frame in frames:
            if frame is None:
                self.close_connection = True
                return
            line = frame
            if not isinstance(frame, bytes):
                line = prefix + json.dumps(frame, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
            self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))
        self.wfile.write(b"0\r\n\r\n")

    def _send_generation(self, body, build_frame, build_call_frames, build_final_frames, prefix=b""):
        response = self.server.build_response(body)
        if response.status != 200:
            return self._send_json({"error": response.error}, response.status, response.headers.items())
        if response.raw:
            return self._send_stream(time.sleep(0.002) or piece for piece in response.raw)

        def generate_frames():
            yield build_frame("", "")
            with self.server.occupy_slot(body):
                self.server.closing.wait(response.first_token_delay_seconds)
            if response.thinking:
                yield build_frame("", response.thinking)
            for piece in [response.text] if isinstance(response.text, str) else response.text:
                yield build_frame(piece, "")
                time.sleep(response.piece_delay_seconds)
            for index, (name, arguments) in enumerate(response.calls):
                yield from build_call_frames(index, name, arguments)
            time.sleep(response.end_delay_seconds)
            if response.closes_connection:
                yield None
            elif response.error:
                yield {"error": response.error}
            elif response.reason:
                yield from build_final_frames(response)

        return self._send_stream(generate_frames(), prefix)

    # Ollama

    def _api_version(self, _):
        return {"version": self.server.version}

    def _api_tags(self, _):
        return {
            "models": [{"name": tag, "digest": f"d-{tag}", **fields} for tag, fields in self.server.installed.items()]
        }

    def _api_ps(self, _):
        return {"models": [{"name": tag, **self.server.ps} for tag in set(self.server.loaded)]}

    def _api_show(self, body):
        info = {"model_info": self.server.model_info} if body.get("verbose") else {}
        return {"template": self.server.template, "modelfile": "FROM /blobs/ours", **info, **self.server.shown}

    def _api_pull(self, body):
        tag = body["model"]
        if tag not in self.server.pullable:
            return self._send_stream(
                [{"status": "pulling manifest"}, {"error": "pull model manifest: file does not exist"}]
            )
        size = self.server.pullable[tag]
        self.server.installed[tag] = {}
        layer = {"status": "pulling", "digest": "sha256:1", "total": size}
        return self._send_stream([layer, layer | {"completed": size}, {"status": "success"}])

    def _load_model(self, tag):
        if tag not in self.server.loaded:
            self.server.loaded.add(tag)
            self.server.events.append(("load", tag))

    def _api_generate(self, body):
        if body.get("raw"):
            self._load_model(body["model"])
            self.server.cached = None
            if self.server.runner_cache:
                self.server.runner_cache.evaluate(["<bos>", body["prompt"]])
            return {"done": True}
        assert body["keep_alive"] == 0
        self.server.events.append(("unload", body["model"]))
        self.server.loaded.discard(body["model"])
        if self.server.runner_cache:
            self.server.runner_cache.unload()
        return {"done": True}

    def _api_embed(self, body):
        self._load_model(body["model"])
        return {"embeddings": [self.server.vectors.get(text, [0, 0, 0, 1]) for text in body["input"]]}

    def _api_chat(self, body):
        if body["model"] in self.server.unloadable:
            return self._send_json({"error": "model requires more system memory"}, 500)
        self._load_model(body["model"])
        if not body["messages"]:
            return {"done": True}
        if body.get("stream") is False:
            return {"message": {"content": self.server.build_response(body).text}, "done": True}
        return self._send_generation(
            body,
            lambda text, thinking: {"message": {"content": text, "thinking": thinking}, "done": False},
            lambda _, name, arguments: [
                {"message": {"tool_calls": [{"function": {"name": name, "arguments": json.loads(arguments)}}]}}
            ],
            lambda response: [
                {
                    "done": True,
                    "done_reason": response.reason,
                    "prompt_eval_count": response.prompt_tokens,
                    **({"prompt_eval_cached_count": response.cached_tokens} if self.server.runner_cache else {}),
                    "eval_count": response.tokens,
                    "load_duration": round(response.load_seconds * 1e9),
                    "eval_duration": round(response.decode_seconds * 1e9),
                }
            ],
        )

    # llama-server, and other servers of OpenAI's protocol

    def _props(self, _):
        settings = {"n_ctx": self.server.ps["context_length"]}
        return {
            "default_generation_settings": settings,
            "total_slots": self.server.slots or 1,
            "build_info": "b7",
            "model_path": "x.gguf",
        }

    def _v1_models(self, _):
        return {"data": self.server.listed}

    def _v1_chat_completions(self, body):
        def build_chunk(**delta):
            return {
                "model": self.server.listed[0]["id"] if self.server.listed else None,
                "choices": [{"delta": delta}],
            }

        def build_call_frames(index, name, arguments):
            yield build_chunk(tool_calls=[{"index": index, "id": f"id{index}", "function": {"name": name}}])
            for piece in (arguments[:3], arguments[3:]):
                yield build_chunk(tool_calls=[{"index": index, "function": {"arguments": piece}}])

        def build_final_frames(response):
            timings = {
                "cache_n": response.cached_tokens,
                "prompt_n": response.prompt_tokens - response.cached_tokens,
                "predicted_n": response.tokens,
                "predicted_ms": response.decode_seconds * 1000,
                "predicted_per_second": 999,
            }
            yield {"choices": [{"finish_reason": response.reason}], "timings": self.server.timings and timings}
            if body.get("stream_options"):
                yield {
                    "choices": [],
                    "usage": {"prompt_tokens": response.prompt_tokens, "completion_tokens": response.tokens},
                }
            yield b"data: [DONE]\n\n"

        return self._send_generation(
            body,
            lambda text, thinking: build_chunk(content=text or None, reasoning_content=thinking),
            build_call_frames,
            build_final_frames,
            b"data: ",
        )

    # Anthropic

    def _v1_messages(self, body):
        def build_frame(text, thinking):
            if text or thinking:
                return {"type": "content_block_delta", "delta": {"text": text} if text else {"thinking": thinking}}
            return {"type": "message_start", "message": {"usage": {"input_tokens": 30, "output_tokens": 1}}}

        def build_call_frames(index, name, arguments):
            block = {"type": "tool_use", "id": f"id{index}", "name": name, "input": {}}
            yield {"type": "content_block_start", "index": index, "content_block": block}
            for piece in (arguments[:3], arguments[3:]):
                delta = {"type": "input_json_delta", "partial_json": piece}
                yield {"type": "content_block_delta", "index": index, "delta": delta}

        def build_final_frames(response):
            delta = {"stop_reason": "max_tokens" if response.reason == "length" else "end_turn"}
            usage = {"input_tokens": response.prompt_tokens, "output_tokens": response.tokens}
            yield {"type": "message_delta", "delta": delta, "usage": usage}
            yield {"type": "message_stop"}

        return self._send_generation(body, build_frame, build_call_frames, build_final_frames, b"event: any\ndata: ")
