"""A judge's server on loopback."""

import json
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace


def by_letters(sample):
    return f"It has letters.\nScore: {sum(sample['response'].encode()) % 11}"


@contextmanager
def judging(reply=by_letters):
    """``reply(sample)`` gives the judge's text, or a status."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            requests.append(body | {"key": self.headers["authorization"]})
            answer = reply(json.loads(body["messages"][-1]["content"]))
            choice = {"message": {"role": "assistant", "content": answer}, "finish_reason": "stop"}
            status, result = 200, {"choices": [choice]}
            if isinstance(answer, int):
                status, result = answer, {"error": {"message": f"no, {requests[-1]['key']}"}}
            with suppress(OSError):  # the client has gone
                self.send_response(status)
                self.send_header("content-type", "application/json")
                self.send_header("retry-after-ms", "1")
                self.end_headers()
                self.wfile.write(json.dumps(result).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/v1"
            yield SimpleNamespace(url=url, requests=requests)
        finally:
            server.shutdown()


def node(server, **keys):
    known = {"model": "grader", "rubric": "Be kind.", "base_url": server.url}
    return {"_component_": "rollout.rewards.judge", **known, **keys}
