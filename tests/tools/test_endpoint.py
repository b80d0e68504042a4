"""What an `Endpoint` sends, and what it makes of each kind of answer. The server is on loopback."""

import http.server
import json
import threading

import pytest

from lamer_jax import Endpoint, LamerError
from lamer_jax.config import EvalConfig
from lamer_jax.evaluation.policy import Question

pytest.importorskip("openai")
QUESTION = Question([{"role": "user", "content": "Hi"}], 9, 1, EvalConfig(top_k=None), None, 5)


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            running.requests.append(request)
            unknown = running.unknown & request.keys()
            body = {"detail": f"Unexpected: {unknown}"} if unknown else {"choices": running.choices}
            self.send_response(422 if unknown else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests, running.unknown = [], set()
        running.choices = [{"message": {"content": "a"}}]
        running.url = f"http://127.0.0.1:{running.server_port}/v1"
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


def test_a_request_leaves_nothing_to_the_servers_defaults(server):
    Endpoint(server.url, "m").ask(QUESTION)
    assert server.requests[0] == {
        "model": "m",
        "messages": QUESTION.messages,
        "max_tokens": 9,
        "temperature": 0.7,
        "top_p": 0.8,
        "top_k": -1,
        "min_p": 0,
        "repetition_penalty": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "seed": 5,
        "chat_template_kwargs": {"date_string": "26 Jul 2024"},
    }


def test_a_server_may_lack_only_fields_that_turn_something_off(server):
    server.unknown = {"min_p", "top_k"}
    endpoint = Endpoint(server.url, "m")
    assert endpoint.ask(QUESTION).text == endpoint.ask(QUESTION).text == "a"
    assert len(server.requests) == 3
    with pytest.raises(RuntimeError, match="top_k"):
        endpoint.ask(QUESTION._replace(sampling=EvalConfig(top_k=20)))


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"message": {"content": None}, "finish_reason": "length"}, ("", True)),
        ({"message": {"reasoning": "a"}, "finish_reason": "length"}, ("<think>a", True)),
        ({"message": {"reasoning_content": "a", "content": "b"}}, ("<think>a</think>b", False)),
        (
            {"message": {"content": "<action>a"}, "stop_reason": "</action>"},
            ("<action>a</action>", False),
        ),
        ({"message": {"content": [{"type": "text", "text": "a"}]}}, ("a", False)),
        ({"message": {"refusal": "No."}, "finish_reason": "stop"}, ("No.", False)),
        ({"message": {"content": "a"}, "finish_reason": "abort"}, None),
        ({"message": {"content": ""}, "finish_reason": "content_filter"}, None),
        (None, None),
    ],
)
def test_each_way_in_which_a_reply_comes_back(server, choice, expected):
    server.choices = [choice] if choice else []
    if expected is None:
        with pytest.raises(RuntimeError, match="The server sent no"):
            Endpoint(server.url, "m").ask(QUESTION)
    else:
        assert Endpoint(server.url, "m").ask(QUESTION) == expected


@pytest.mark.parametrize("fields", [{"n": 2}, {"stream": True}, {"api_key": "made-up"}])
def test_a_request_that_cannot_be_scored_or_stored_is_refused(server, fields):
    with pytest.raises(LamerError):
        Endpoint(server.url, "m", fields)
