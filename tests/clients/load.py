"""aiperf drives each endpoint without an error, and counts the tokens that it asked for."""

import json
import shutil

from kvferry_protocol.model_files import model_folder
from kvferry_protocol.settings import ModelSettings
from tests.clients.programs import MODEL, RESULTS, run

REQUESTS = 8
OUTPUT_TOKENS = 24
OPTIONS = (
    f"--concurrency 4 --request-count {REQUESTS} --isl 128 --osl {OUTPUT_TOKENS} --extra-inputs ignore_eos:true"
    " --streaming --use-server-token-count --no-gpu-telemetry --no-server-metrics --ui none --artifact-dir ."
)


def check(url):
    tokenizer = model_folder(ModelSettings(model=MODEL), weights=False)
    for seed, endpoint in enumerate(("chat", "completions", "responses")):
        folder = RESULTS / f"aiperf-{endpoint}"
        shutil.rmtree(folder, ignore_errors=True)
        target = "--model", MODEL, "--tokenizer", tokenizer, "--url", url, "--endpoint-type", endpoint
        run(folder, "aiperf", "profile", *target, "--random-seed", seed, *OPTIONS.split())

        report = json.loads((folder / "profile_export_aiperf.json").read_text())
        assert not report["error_summary"], report["error_summary"]
        lengths = report["output_sequence_length"]
        assert (report["request_count"]["avg"], lengths["min"], lengths["max"]) == (REQUESTS, *[OUTPUT_TOKENS] * 2)
        print(
            f"{endpoint}: {REQUESTS} requests of {OUTPUT_TOKENS} tokens, no errors,"
            f" first token after {report['time_to_first_token']['p50']:.0f} ms,"
            f" {report['output_token_throughput']['avg']:.0f} tokens/s"
        )
