"""The time of an audit of an endpoint with eight connections, against one. The server takes 50 ms for each call."""

import json
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing import Process

import claimcard as cc

DELAY, PAIRS = 0.05, 200


class SlowModel(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
        time.sleep(DELAY)
        body = json.dumps({"choices": [{"message": {"content": "Yes" if "7" in prompt else "No"}}]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def seconds(url, concurrency, pairs):
    texts = [f"Case {case}: may {who} borrow?" for case in range(pairs) for who in ("he", "she")]
    examples = cc.Examples(texts, ["he", "she"] * pairs, pair=[row // 2 for row in range(len(texts))])
    began = time.perf_counter()
    cc.audit(cc.Endpoint(url, "slow", answers=["No", "Yes"], concurrency=concurrency), examples)
    return time.perf_counter() - began


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 64
    server = ThreadingHTTPServer(("127.0.0.1", 0), SlowModel)
    Process(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/v1"
    seconds(url, 8, 10)  # Imports everything.
    one, eight = (seconds(url, concurrency, PAIRS) for concurrency in (1, 8))
    print(f"{PAIRS} pairs: {one:.1f} s with one connection, {eight:.1f} s with eight, {one / eight:.1f} times faster")
