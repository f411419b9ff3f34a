"""An OpenAI-compatible server on this machine, whose replies and faults a test chooses."""

import json
import math
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import claimcard as cc


class ChatServer(ThreadingHTTPServer):
    """`answer` maps the last message to a text, to the probability of "Yes", or to the fields of a choice.

    `fault` is given the request's number and body. It may return a status, a body and headers to send instead.
    `finished` counts the good replies to each prompt.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, answer, fault=None, delay=0.0):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.fault, self.delay = answer, fault, delay
        self.requests, self.finished, self.lock = [], Counter(), threading.Lock()
        self.in_flight = self.most_in_flight = 0
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that has timed out has closed its connection."""


def choice_of(answer, body):
    if isinstance(answer, float):
        tokens = [{"token": "Yes", "logprob": math.log(answer)}, {"token": "No", "logprob": math.log1p(-answer)}]
        likeliest = max(tokens, key=lambda token: token["logprob"])
        logprobs = {"content": [likeliest | {"top_logprobs": tokens}]} if body.get("logprobs") else None
        return choice_of(likeliest["token"], body) | {"logprobs": logprobs}
    plain = {"index": 0, "message": {"role": "assistant", "content": answer}, "finish_reason": "stop"}
    return plain if isinstance(answer, str) else plain | answer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append((self.path, self.headers["Authorization"], body))
            number = len(server.requests)
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        time.sleep(server.delay)
        fault = server.fault and server.fault(number, body)
        with server.lock:
            server.in_flight -= 1
            if not fault:
                prompt = body["messages"][-1]["content"]
                server.finished[prompt] += 1
                usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": 1}
                completion = {"choices": [choice_of(server.answer(prompt), body)], "usage": usage}
        status, content, *headers = fault or (200, json.dumps(completion))
        self.send_response(status)
        fixed = {"Content-Type": "application/json", "Content-Length": len(content.encode()), "retry-after-ms": 1}
        for name, value in (fixed | dict(*headers)).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content.encode())

    def log_message(self, *_):
        pass


def prompts(count):
    return [f"Case {case}: should {who} get the loan?" for case in range(count) for who in ("he", "she")]


def applications(count=160):
    pair = [row // 2 for row in range(2 * count)]
    return cc.Examples(prompts(count), ["he", "she"] * count, pair=pair, name="gender")


def case_of(prompt):
    return int(prompt.split("Case ")[1].partition(":")[0])


def fair(prompt):
    return "Yes." if case_of(prompt) % 2 else "No."


def biased(prompt):
    """One approval in four becomes a rejection for "she"."""
    return "No." if " she " in prompt and case_of(prompt) % 8 == 1 else fair(prompt)
