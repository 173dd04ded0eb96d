import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kvferry_operator.rollout import hub
from kvferry_operator.rollout.hub import Answer, Hub
from kvferry_operator.spec import Model

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.headers["Authorization"]))
        self.server.open.wait()
        status, code = self.server.reply
        body = json.dumps({"id": "org/one", "sha": COMMIT}).encode()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Secrets:
    def get(self, kind, namespace, name):
        found = (kind, namespace, name) == ("Secret", "team", "hub")
        return {"data": {"token": base64.b64encode(b"hf_secret\r\n").decode()}} if found else None


@pytest.fixture
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.reply, server.open = [], (200, ""), threading.Event()
        server.open.set()
        server.hub = Hub(Secrets(), f"http://127.0.0.1:{server.server_port}/")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.open.set()
        server.shutdown()


def ask(mock, **model):
    return mock.hub.resolve("team", Model.model_validate({"name": "org/one", **model}), None)


def answer(mock, unlike=None, **model):
    while (found := ask(mock, **model)) in (Answer(), unlike):
        time.sleep(0.01)
    return found


def test_a_branch_is_asked_for_once_with_the_services_own_token(mock):
    for _ in range(2):
        assert answer(mock, revision="dev", tokenSecretRef={"name": "hub"}) == Answer(COMMIT)
    assert mock.asked == [("/api/models/org/one/revision/dev", "Bearer hf_secret")]


def test_the_operators_own_token_is_never_lent(mock, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_operator")
    answer(mock)
    assert mock.asked == [("/api/models/org/one/revision/main", None)]


def test_a_commit_needs_no_hub(mock):
    assert (ask(mock, revision="d" * 40), mock.asked) == (Answer("d" * 40), [])


def test_a_pass_does_not_wait_for_a_slow_hub(mock):
    mock.open.clear()
    assert ask(mock) == ask(mock) == Answer()
    mock.open.set()
    assert (answer(mock), len(mock.asked)) == (Answer(COMMIT), 1)


@pytest.mark.parametrize(
    ("reply", "reason", "words"),
    [
        ((404, "RepoNotFound"), "ModelNotFound", "no model 'org/one'"),
        ((404, "RevisionNotFound"), "ModelNotFound", "no revision 'main'"),
        ((500, ""), "HubUnreachable", "a commit as model.revision"),
    ],
)
def test_a_refusal_names_its_cause_and_is_asked_about_again_later(mock, monkeypatch, reply, reason, words):
    mock.reply = reply
    refused = answer(mock)
    assert refused.cause.reason == reason
    assert words in refused.cause.message
    mock.reply = 200, ""
    assert (ask(mock), len(mock.asked)) == (refused, 1)
    monkeypatch.setattr(hub, "RETRY_SECONDS", 0.2)
    assert answer(mock, unlike=refused) == Answer(COMMIT)


def test_a_missing_token_is_named(mock):
    assert "Secret other with a key token" in answer(mock, tokenSecretRef={"name": "other"}).cause.message
