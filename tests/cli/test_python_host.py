"""An `LLM` is a guest in its program: it takes nothing over, never hangs it, and leaves nothing behind."""

import gc
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from kvferry import LLM, EngineError
from kvferry_engine.engine import Engine
from kvferry_engine.runner import Runner
from tests.tiny_models import greedy, prompt_of

SMALL = {"dtype": "float32", "device": "cpu", "kv_cache_size": "8MiB", "host_cache_size": "1MiB", "max_num_seqs": 4}
GREEDY = {"temperature": 0, "use_tqdm": False}
ENDLESS = {"prompts": ["a"] * 500, "max_tokens": 4000, "ignore_eos": True, **GREEDY}

# No guard for `__main__`, and no `close`.
SCRIPT = """
import json, sys
import kvferry.main
assert not {"torch", "transformers", "kvferry.offline"} & set(sys.modules)
from kvferry import LLM
folder, settings, prompt = json.loads(sys.argv[1])
llm = LLM(folder, **settings)
print(llm.generate("a", structured_outputs={"choice": ["yes"]}, use_tqdm=False)[0].outputs[0].text)
print(llm.generate(prompt, max_tokens=1, use_tqdm=False)[0].num_cached_tokens)
assert not any(name.startswith("nixl") for name in sys.modules)
"""


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama[0], **SMALL) as llm:
        yield llm


def at_first_request(monkeypatch, action):
    """Call `action` on the engine's thread, and return a list that will hold the engine."""
    engines, submit = [], Engine.submit

    def watched(engine, message, send):
        submit(engine, message, send)
        if not engines:
            engines.append(engine)
            action()

    monkeypatch.setattr(Engine, "submit", watched)
    return engines


def assert_threads_end(before):
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive(), thread.name


def host_state():
    return (
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)],
        (logging.root.level, list(logging.root.handlers), logging.getLogger("kvferry").level),
        (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), sys.getswitchinterval()),
        (torch.get_num_threads(), torch.random.get_rng_state().tolist(), dict(os.environ)),
        {connection.laddr for connection in psutil.Process().net_connections("all") if connection.laddr},
    )


def test_a_second_llm_opens_no_port_changes_no_setting_and_frees_all_when_closed(llm, tiny_llama):
    prompt = prompt_of(20)
    first = llm.generate(prompt, **GREEDY)[0].outputs
    gc.collect()  # or the NIXL agents of earlier tests could close their ports meanwhile
    state, threads = host_state(), set(threading.enumerate())
    with LLM(tiny_llama[0], **SMALL) as second:
        assert second.generate(prompt, **GREEDY)[0].outputs == first
        assert host_state() == state
    assert_threads_end(threads)  # the kernels' own end only once the weights are freed
    second.close()
    with pytest.raises(EngineError, match="closed"):
        second.generate(prompt)
    assert llm.generate(prompt, **GREEDY)[0].outputs == first


async def test_it_answers_inside_a_running_event_loop_and_from_several_threads(llm, tiny_llama):
    def answers(seed):
        results = llm.generate([prompt_of(9, seed)] * 8, max_tokens=3, **GREEDY)
        return [result.outputs[0].token_ids for result in results]

    with ThreadPoolExecutor(3) as threads:
        others = threads.map(answers, range(1, 4))
        assert [answers(0), *others] == [[greedy(tiny_llama[1], prompt_of(9, seed), 3)] * 8 for seed in range(4)]


def test_ctrl_c_cancels_the_batch_and_leaves_the_llm_usable(llm, monkeypatch):
    engines = at_first_request(monkeypatch, lambda: signal.raise_signal(signal.SIGUSR1))
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)  # SIGINT is ignored in a background job
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate(**ENDLESS)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert len(llm.generate("b", max_tokens=2, n=12, **GREEDY)[0].outputs) == 12  # which takes all the room
    assert not engines[0].requests


def test_closing_ends_the_batch_of_another_thread(tiny_llama, monkeypatch):
    started = threading.Event()
    at_first_request(monkeypatch, started.set)
    with ThreadPoolExecutor(1) as threads:
        with LLM(tiny_llama[0], **SMALL) as llm:
            running = threads.submit(llm.generate, **ENDLESS)
            assert started.wait(60)
        with pytest.raises(EngineError, match="closed"):
            running.result(60)


def test_an_engine_that_fails_raises_now_and_later(tiny_llama, monkeypatch, caplog):
    def fail(*_):
        raise MemoryError("the device is full")

    threads = set(threading.enumerate())
    with LLM(tiny_llama[0], **SMALL) as llm:
        monkeypatch.setattr(Runner, "_launch", fail)
        for _ in range(2):
            with pytest.raises(EngineError, match=r"the engine failed.*the device is full"):
                llm.generate(**ENDLESS)
    assert_threads_end(threads)
    assert not caplog.records


def test_a_script_exits_by_itself_and_the_next_run_finds_its_pages_on_disk(tiny_llama, tmp_path):
    settings, prompt = SMALL | {"disk_cache_dir": str(tmp_path / "cache")}, prompt_of(161)
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, script, json.dumps([str(tiny_llama[0]), settings, prompt])]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "yes\n0\n", "")
    with LLM(tiny_llama[0], **settings) as llm:
        (result,) = llm.generate(prompt, max_tokens=3, **GREEDY)
    assert (result.num_cached_tokens, result.outputs[0].token_ids) == (160, greedy(tiny_llama[1], prompt, 3))
