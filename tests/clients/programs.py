"""Runs the clients' programs from their own environment, with their telemetry off."""

import os
import subprocess
import sys
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOME = Path(__file__).parents[2] / ".tools" / "clients"
RESULTS = HOME / "results"
PRIVATE = {
    "HF_DATASETS_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_DATASETS_CACHE": str(RESULTS / "datasets"),
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "DO_NOT_TRACK": "1",
    "OPENAI_API_KEY": "unused",
}


def run(folder, program, *arguments):
    """Run a program in `folder`, which keeps its log, and return what it printed."""
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "log.txt"
    with log.open("w") as output:
        command = [HOME / "bin" / program, *map(str, arguments)]
        status = subprocess.call(
            command, cwd=folder, env=os.environ | PRIVATE, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    if status:
        sys.exit(f"{log.read_text()[-4000:]}\n{program} failed with status {status}; its log is {log}")
    return log.read_text()
