"""Runs scenarios by name, inside the node. They mostly wait, so two services take them side by side."""

import json
import os
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.cluster.client import QUESTIONS, Answer, Client, say
from tests.cluster.scenarios import EACH_GATEWAY, SCENARIOS
from tests.cluster.service import SPARE_GPUS, Service, until

NAMESPACES = ("llm-a", "llm-b")
_first = threading.Lock()


def _undisturbed_answers(service, file):
    with _first:
        if not file.exists():
            client = Client(service.host, service.key(), {})
            file.write_text(json.dumps({question: client.ask(Answer(question)).text for question in QUESTIONS}))
        return json.loads(file.read_text())


def _run(folder, namespace, waiting):
    """Takes scenarios from `waiting` until none is left, and returns those that failed."""
    service, failed = Service(folder, namespace), []
    service.settle()
    anyone = Client(service.host, None, {})
    until("the Ingress", lambda: all(anyone.anonymous("/v1/models").status_code == 401 for _ in EACH_GATEWAY))
    expected = _undisturbed_answers(service, folder / "run/e2e/answers.json")
    for name in waiting:
        threading.current_thread().name = name
        say(f"in {namespace}. {SCENARIOS[name].__doc__}")
        started = time.monotonic()
        try:
            SCENARIOS[name](service, Client(service.host, service.key(), expected))
        except Exception:
            say(traceback.format_exc() + service.kube("get", "kvf,pods", "-owide"))
            failed.append(name)
        service.offer_gpus(SPARE_GPUS)
        say(f"{'FAILED' if name in failed else 'passed'} in {time.monotonic() - started:.0f} s")
    return failed


def main(names):
    if names == ["--list"]:
        print("\n".join(f"{name:17} {function.__doc__}" for name, function in SCENARIOS.items()))
        return
    names = names or list(SCENARIOS)
    folder, waiting = Path(os.environ["CLUSTER_DIR"]), iter(names)
    with ThreadPoolExecutor(len(NAMESPACES)) as pool:
        runs = [pool.submit(_run, folder, namespace, waiting) for namespace in NAMESPACES[: len(names)]]
    if failed := [name for run in runs for name in run.result()]:
        sys.exit(f"failed: {' '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
