"""A JSON server on the loopback interface that counts replies, and neither logs nor stores requests."""

import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class CountingServer(ThreadingHTTPServer):
    """Serve `port` with `handler_class`, and collect reply `statistics`."""

    request_queue_size = 128

    def __init__(self, port, handler_class):
        super().__init__(("127.0.0.1", port), handler_class)
        #: `truncated_texts` has the replies that reached `max_tokens`, which lm-eval's log does not identify.
        self.statistics = {"reply_count": 0, "token_count": 0, "truncated_texts": []}
        self._statistics_lock = threading.Lock()

    def record_reply(self, token_count, truncated_text=None):
        """Count a reply of `token_count` tokens. `truncated_text` is its text if it was truncated."""
        with self._statistics_lock:
            self.statistics["reply_count"] += 1
            self.statistics["token_count"] += token_count
            if truncated_text:
                self.statistics["truncated_texts"].append(truncated_text)

    def handle_error(self, request, client_address):
        """Print the error of `request`, unless the client at `client_address` closed the connection."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class JsonHandler(BaseHTTPRequestHandler):
    """A handler with persistent connections and no access log."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1  # buffered, so that the headers and the body are sent in one write

    def log_message(self, *_):
        pass

    def read_body(self):
        """Return the request body as bytes."""
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def send_json(self, content, status=200):
        """Respond with `status` and the encoded JSON `content`."""
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)
