"""A server with Ollama's API and its non-streaming OpenAI API, on a simulated device.

Usage: python -m comparison.fake_server PORT instant|gpu TAG...
"""

import contextlib
import hashlib
import json
import sys
import threading
import time

from .fake_replies import build_reply_tokens, compute_embedding
from .gpu_model import InstantDevice, SimulatedGpu, count_tokens
from .json_server import CountingServer, JsonHandler

_MODEL_BYTES = 2500 << 20
_DEVICE_CLASSES = frozendict(instant=InstantDevice, gpu=SimulatedGpu)


class _OllamaServer(CountingServer):
    """Serve the models `tags` from `device` on `port`."""

    def __init__(self, port, device, tags):
        super().__init__(port, _OllamaHandler)
        self.device = device
        self.tags = tags
        self.loaded_tags = set()
        self._load_lock = threading.Lock()

    def load_model(self, tag):
        """Load the model `tag` unless it is loaded."""
        with self._load_lock:
            if tag not in self.loaded_tags:
                self.device.load_model()
                self.loaded_tags.add(tag)


def _build_model_list(tags, **extra_fields):
    """Return a response of /api/tags or /api/ps that lists `tags`, each with `extra_fields`."""
    models = [
        {"name": tag, "digest": hashlib.sha256(tag.encode()).hexdigest(), "size": _MODEL_BYTES, **extra_fields}
        for tag in tags
    ]
    return {"models": models}


class _OllamaHandler(JsonHandler):
    """A route receives the parsed request `body`, and returns the response body, or None if it has streamed it."""

    def do_POST(self):
        body = json.loads(self.read_body() or "{}")
        route = self._ROUTES.get(self.path)
        if not route:
            self.send_json(b'{"error": "not found"}', 404)
        elif response := route(self, body):
            self.send_json(json.dumps(response).encode())

    do_GET = do_POST

    def _get_statistics(self, body):
        return self.server.statistics

    def _get_version(self, body):
        return {"version": "0.24.0"}

    def _list_installed_models(self, body):
        return _build_model_list(self.server.tags)

    def _list_loaded_models(self, body):
        return _build_model_list(set(self.server.loaded_tags), size_vram=_MODEL_BYTES, context_length=4096)

    def _show_model(self, body):
        return {"template": "{{ .Messages }}", "capabilities": ["completion"]}

    def _embed_texts(self, body):
        self.server.device.embed_texts(body["input"])
        return {"embeddings": list(map(compute_embedding, body["input"]))}

    def _embed_single_text(self, body):
        (embedding,) = self._embed_texts({"input": [body["prompt"]]})["embeddings"]
        return {"embedding": embedding}

    def _handle_generate(self, body):
        if body.get("keep_alive") == 0:
            self.server.loaded_tags.discard(body["model"])
        else:
            self.server.load_model(body["model"])
            if body.get("prompt"):
                list(self.server.device.generate_tokens(body["prompt"], ["."]))
        return {"done": True}

    def _handle_chat(self, body):
        if not body["messages"]:
            return self._handle_generate(body)
        max_tokens = body.get("options", {}).get("num_predict")
        if body.get("stream") is False:
            text, final_frame = self._generate_reply(body, max_tokens)
            return {"message": {"role": "assistant", "content": text}, **final_frame}
        self.send_response(200)
        self.send_header("Content-Type", "application/x-ndjson")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        _, final_frame = self._generate_reply(body, max_tokens, on_token=self._write_token)
        self._write_frame(final_frame, suffix=b"0\r\n\r\n")
        return None

    def _handle_chat_completions(self, body):
        text, final_frame = self._generate_reply(body, body.get("max_tokens"))
        prompt_tokens = final_frame["prompt_eval_count"]
        completion_tokens = final_frame["eval_count"]
        message = {"role": "assistant", "content": text}
        return {
            "id": "reply",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": body["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": final_frame["done_reason"]}],
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
            },
        }

    def _generate_reply(self, body, max_tokens, on_token=None):
        """Generate up to `max_tokens` for `body`, passing each to `on_token`. Return the text and the final frame."""
        self.server.load_model(body["model"])
        system_prompt = body["messages"][0]["content"]
        user_prompt = body["messages"][-1]["content"]
        all_tokens = build_reply_tokens(system_prompt, user_prompt)
        tokens, timestamps_ns = [], []
        try:
            with contextlib.closing(self.server.device.generate_tokens(user_prompt, all_tokens[:max_tokens])) as stream:
                for token in stream:
                    timestamps_ns.append(time.perf_counter_ns())
                    tokens.append(token)
                    if on_token:
                        on_token(token)
        finally:
            text = "".join(tokens)
            is_truncated = len(tokens) < len(all_tokens)
            self.server.record_reply(len(tokens), text if is_truncated else None)
        return text, {
            "done": True,
            "done_reason": "length" if is_truncated else "stop",
            "prompt_eval_count": count_tokens(system_prompt + user_prompt),
            "eval_count": len(tokens),
            "eval_duration": timestamps_ns[-1] - timestamps_ns[0],
        }

    def _write_token(self, token):
        """Write a frame with `token`."""
        self._write_frame({"message": {"content": token}, "done": False})

    def _write_frame(self, frame, suffix=b""):
        """Write `frame` as one HTTP chunk, followed by `suffix`."""
        line = json.dumps(frame).encode() + b"\n"
        self.wfile.write(b"%x\r\n%s\r\n%s" % (len(line), line, suffix))
        self.wfile.flush()

    _ROUTES = {
        "/statistics": _get_statistics,
        "/api/version": _get_version,
        "/api/tags": _list_installed_models,
        "/api/ps": _list_loaded_models,
        "/api/show": _show_model,
        "/api/embed": _embed_texts,
        "/api/embeddings": _embed_single_text,
        "/api/generate": _handle_generate,
        "/api/chat": _handle_chat,
        "/v1/chat/completions": _handle_chat_completions,
    }


if __name__ == "__main__":
    port, device_name, *tags = sys.argv[1:]
    device = _DEVICE_CLASSES[device_name]()
    _OllamaServer(int(port), device, tags).serve_forever()
