"""lm-eval gives the same results through kvferry as with its own transformers backend, both in float32."""

import hashlib
import json
import shutil

from tests.clients.programs import HOME, MODEL, RESULTS, run

CHOICES = 4
TOLERANCE = 1e-4  # relative, since a continuation's rounding errors add up


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]


def task_files(gsm8k, count):
    """lm-eval's own GSM8K task on local files, and a task that asks which of four first steps belongs to a problem."""
    problems = read_lines(gsm8k / "test.jsonl")
    steps = [problem["answer"].splitlines()[0] for problem in problems]
    questions = [
        {
            "question": problem["question"],
            "choices": [steps[number - number % CHOICES + choice] for choice in range(CHOICES)],
            "label": number % CHOICES,
        }
        for number, problem in enumerate(problems[: min(count, len(problems) // CHOICES * CHOICES)])
    ]
    generation = {
        "include": str(next(HOME.glob("lib/*/site-packages/lm_eval/tasks/gsm8k/gsm8k.yaml"))),
        "task": "solve",
        "tag": [],
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {"train": "../fewshot.jsonl", "test": "../test.jsonl"}},
        "num_fewshot": 2,
    }
    likelihood = {
        "task": "first_step",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "../steps.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    data = {"fewshot": read_lines(gsm8k / "fewshot.jsonl"), "test": problems[:count], "steps": questions}
    files = {f"{name}.jsonl": "\n".join(map(json.dumps, rows)) for name, rows in data.items()}
    return files | {f"{task['task']}.yaml": json.dumps(task) for task in (generation, likelihood)}


def evaluate(folder, backend, settings):
    shutil.rmtree(folder, ignore_errors=True)
    options = "--tasks solve,first_step --include_path .. --gen_kwargs max_gen_toks=96 --batch_size 4 --device cpu"
    run(folder, "lm-eval", "--model", backend, "--model_args", settings, *options.split(), "--log_samples", "-o", ".")
    (folder / "finished").touch()


def samples(folder, task):
    """Each document's responses, in the documents' order."""
    rows = read_lines(next(folder.glob(f"*/samples_{task}_*.jsonl")))
    responses = {row["doc_id"]: row["resps"] for row in rows}
    return [response for _, document in sorted(responses.items()) for (response,) in document]


def scores(folder):
    results = json.loads(next(folder.glob("*/results_*.json")).read_text())["results"]
    return {
        f"{task} {metric}": value
        for task, metrics in results.items()
        for metric, value in metrics.items()
        if "," in metric and "stderr" not in metric
    }


def reference(gsm8k, count):
    """The folder of transformers' results. They take minutes, so they are kept until the tasks change."""
    files = task_files(gsm8k, count)
    folder = RESULTS / f"lm-eval-{hashlib.sha256(json.dumps(files).encode()).hexdigest()[:8]}" / "transformers"
    if not (folder / "finished").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder.parent / name).write_text(text)
        evaluate(folder, "hf", f"pretrained={MODEL},dtype=float32")
    return folder


def check(url, gsm8k, count):
    theirs = reference(gsm8k, count)
    ours = theirs.with_name("kvferry")
    evaluate(ours, "local-completions", f"model={MODEL},base_url={url}/v1/completions,num_concurrent=2,max_retries=1")

    texts = list(zip(samples(ours, "solve"), samples(theirs, "solve"), strict=True))
    likelihoods = list(zip(samples(ours, "first_step"), samples(theirs, "first_step"), strict=True))
    equal = sum(mine == other for mine, other in texts)
    worst = max(abs(float(mine[0]) / float(other[0]) - 1) for mine, other in likelihoods)
    empty = sum(not other for _, other in texts)
    print(f"{equal} of {len(texts)} generations are the same text as transformers' ({empty} of which are empty)")
    print(f"{len(likelihoods)} log-likelihoods differ from transformers' by at most {worst:.1e} of their size")
    for (metric, mine), other in zip(scores(ours).items(), scores(theirs).values(), strict=True):
        print(f"{metric}: {mine:.3f}, and {other:.3f} with transformers")

    assert equal == len(texts) == count, f"compare the samples in {ours.parent}"
    assert worst < TOLERANCE and all(mine[1] == other[1] for mine, other in likelihoods)
    assert scores(ours) == scores(theirs)
