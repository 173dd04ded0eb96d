"""The half of tests/clients/run that starts a fleet and points each client at it."""

import argparse
from pathlib import Path

from tests.clients import evaluation, load
from tests.clients.programs import MODEL, RESULTS, run
from tests.fleet.harness import Fleet


def chat_model(fleet):
    print(run(RESULTS / "langchain", "python", Path(__file__).with_name("chat_model.py"), fleet.url, MODEL), end="")


def main():
    checks = {
        "langchain": chat_model,
        "aiperf": load.check,
        "lm-eval": lambda fleet: evaluation.check(fleet.url, arguments.gsm8k, arguments.problems),
    }
    parser = argparse.ArgumentParser("tests/clients/run", description="Run real clients against `kvferry serve`.")
    parser.add_argument("gsm8k", type=Path, help="a folder with test.jsonl and fewshot.jsonl")
    parser.add_argument("--only", choices=checks, action="append", help="a client to run; repeatable (default: all)")
    parser.add_argument("--problems", type=int, default=12, help="how many lm-eval takes in each task (default: 12)")
    arguments = parser.parse_args()
    for path in (arguments.gsm8k / "test.jsonl", arguments.gsm8k / "fewshot.jsonl"):
        if not path.is_file():
            parser.error(f"there is no {path}")

    with Fleet(MODEL, "--dtype", "float32", "--disaggregate", "always", "--kv-cache-size", "1GiB") as fleet:
        for name in arguments.only or checks:
            print(f"== {name}")
            checks[name](fleet)
            assert fleet.work()["decode"]["kv_bytes_received"] > 0, "no prompt went through prefill"
    print("== passed")


if __name__ == "__main__":
    main()
