"""Finds the commit that a hub revision names. The question is asked on a thread of its own, so no pass waits for it."""

from __future__ import annotations

import base64
import re
import threading
import time
from dataclasses import dataclass

from huggingface_hub import HfApi
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

from kvferry_operator.cluster import Cluster
from kvferry_operator.spec import Model
from kvferry_operator.status import Cause

RETRY_SECONDS = 30
_TIMEOUT_SECONDS = 10
_GLANCE_SECONDS = 0.05  # A nearby hub answers within this, which saves a pass.
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Answer:
    """With neither a commit nor a cause, the hub has yet to answer."""

    commit: str | None = None
    cause: Cause | None = None

    @property
    def unreachable(self) -> bool:
        return self.cause is not None and self.cause.reason == "HubUnreachable"


class Hub:
    """Remembers one service's last question, and asks again after a while if it failed."""

    def __init__(self, cluster: Cluster, endpoint: str | None) -> None:
        self._cluster = cluster
        self._endpoint = endpoint and endpoint.rstrip("/")
        self._question: object = None
        self._answers: list[Answer] = []
        self._asked_at = 0.0

    def resolve(self, namespace: str, model: Model, occasion: object) -> Answer:
        """A branch is looked up anew for each `occasion`."""
        if model.revision and _COMMIT.fullmatch(model.revision):
            return Answer(model.revision)
        if (question := (namespace, model, occasion)) != self._question:
            self._question, self._answers = question, [Answer()]
            self._ask(namespace, model)
        elif self._answers[-1].cause and time.monotonic() - self._asked_at >= RETRY_SECONDS:
            self._ask(namespace, model)
        return self._answers[-1]

    def _ask(self, namespace: str, model: Model) -> None:
        self._asked_at = time.monotonic()
        answers = self._answers = self._answers[-1:]  # A late answer to an earlier question goes to a list of its own.
        thread = threading.Thread(target=lambda: answers.append(self._look_up(namespace, model)), daemon=True)
        thread.start()
        thread.join(_GLANCE_SECONDS)

    def _look_up(self, namespace: str, model: Model) -> Answer:
        try:
            token = ""
            if reference := model.token_secret_ref:
                secret = self._cluster.get("Secret", namespace, reference.name) or {}
                token = base64.b64decode(secret.get("data", {}).get(reference.key, "")).decode().strip()
                if not token:
                    message = f"model.tokenSecretRef: there is no Secret {reference.name} with a key {reference.key}"
                    return Answer(cause=Cause("TokenMissing", message))
            # False, since the library would otherwise send any token that the operator's own environment holds.
            api = HfApi(self._endpoint, token=token or False)
            commit = api.model_info(model.name, revision=model.revision or "main", timeout=_TIMEOUT_SECONDS).sha
        except RevisionNotFoundError:
            return Answer(cause=Cause("ModelNotFound", f"{model.name} has no revision {model.revision or 'main'!r}"))
        except (HFValidationError, RepositoryNotFoundError):
            message = (
                f"the hub has no model {model.name!r}; check the name, or set model.tokenSecretRef if it is private"
            )
            return Answer(cause=Cause("ModelNotFound", message))
        except Exception as error:  # Only its type is told, since the text of some holds the request's headers.
            return _unreachable(model, type(error).__name__)
        return Answer(commit) if commit and _COMMIT.fullmatch(commit) else _unreachable(model, "it named no commit")


def _unreachable(model: Model, why: str) -> Answer:
    message = f"cannot ask the hub for the commit of {model.name} ({why}); a commit as model.revision needs no hub"
    return Answer(cause=Cause("HubUnreachable", message))
