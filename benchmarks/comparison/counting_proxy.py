"""A proxy that reads the server's token counts from non-streaming replies, because some harnesses do not log them."""

import contextlib
import http.client
import json
import threading
from urllib.parse import urlsplit

from .json_server import CountingServer, JsonHandler


class _ProxyHandler(JsonHandler):
    def do_POST(self):
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream_address)) as connection:
            connection.request(self.command, self.path, self.read_body() or None, {"Content-Type": "application/json"})
            response = connection.getresponse()
            content = response.read()
        if response.status == 200 and "/chat" in self.path:
            self._record_reply(json.loads(content))
        self.send_json(content, response.status)

    do_GET = do_POST

    def _record_reply(self, reply):
        """Add `reply`, in OpenAI's or Ollama's format, to the statistics."""
        if "choices" in reply:
            choice = reply["choices"][0]
            token_count = reply.get("usage", {}).get("completion_tokens", 0)
            truncated_text = choice["message"]["content"] if choice["finish_reason"] == "length" else None
            self.server.record_reply(token_count, truncated_text)
        else:
            self.server.record_reply(reply.get("eval_count", 0))


@contextlib.contextmanager
def start_counting_proxy(upstream_url):
    """Run a proxy for `upstream_url` within the context. Yield the proxy's URL and its statistics."""
    with CountingServer(0, _ProxyHandler) as server:
        server.upstream_address = urlsplit(upstream_url).netloc
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.statistics
        finally:
            server.shutdown()
