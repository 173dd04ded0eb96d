"""aiperf drives each endpoint without an error, and gets the tokens that it asked for."""

import json
import shutil

from kvferry_protocol.model_files import model_folder
from kvferry_protocol.settings import ModelSettings
from tests.clients.programs import MODEL, RESULTS, run

REQUESTS = 8
OUTPUT_TOKENS = 24
OPTIONS = (
    f"--concurrency 4 --request-count {REQUESTS} --isl 128 --osl {OUTPUT_TOKENS} --extra-inputs ignore_eos:true"
    " --streaming --no-gpu-telemetry --no-server-metrics --ui none --artifact-dir ."
)


def generated(fleet):
    tenants = json.loads(fleet.get("/fleet")[1])["gateway"]["tenants"]
    return sum(tenant["generation_tokens"] for tenant in tenants.values())


def check(fleet):
    tokenizer = model_folder(ModelSettings(model=MODEL), weights=False)
    for seed, endpoint in enumerate(("chat", "completions", "responses")):
        folder = RESULTS / f"aiperf-{endpoint}"
        shutil.rmtree(folder, ignore_errors=True)
        target = "--model", MODEL, "--tokenizer", tokenizer, "--url", fleet.url, "--endpoint-type", endpoint
        # aiperf reads no usage from `response.incomplete`, the event that ends a response at its limit. There it counts
        # by tokenizing the text again, which need not give the same tokens.
        counting = [] if endpoint == "responses" else ["--use-server-token-count"]
        before = generated(fleet)
        run(folder, "aiperf", "profile", *target, *counting, "--random-seed", seed, *OPTIONS.split())

        report = json.loads((folder / "profile_export_aiperf.json").read_text())
        assert not report["error_summary"], report["error_summary"]
        lengths = report["output_sequence_length"]
        assert (report["request_count"]["avg"], generated(fleet) - before) == (REQUESTS, REQUESTS * OUTPUT_TOKENS)
        assert not counting or lengths["min"] == lengths["max"] == OUTPUT_TOKENS
        print(
            f"{endpoint}: {REQUESTS} requests of {lengths['avg']:.1f} tokens, no errors,"
            f" first token after {report['time_to_first_token']['p50']:.0f} ms,"
            f" {report['output_token_throughput']['avg']:.0f} tokens/s"
        )
