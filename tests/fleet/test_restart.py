"""SIGTERM and the disk tier, through `kvferry serve`."""

from tests.fleet.harness import PAGE, Fleet, assert_greedy, eventually, prompt_of


def test_sigterm_lets_a_stream_finish_and_after_a_restart_its_prompt_comes_from_disk_for_its_own_key_alone(
    tiny_llama, tmp_path
):
    folder, reference = tiny_llama
    flags = "--dtype", "float32", "--prefill", 0, "--kv-cache-size", "4MiB", "--api-key", "mine", "--api-key", "theirs"
    disk = "--disk-cache-dir", tmp_path, "--disk-cache-size", "8MiB"
    prompt = prompt_of(10 * PAGE + 1)

    def ask(fleet, key):
        return fleet.complete(prompt, 8, extra_headers={"Authorization": f"Bearer {key}"})

    with Fleet(folder, *flags, *disk) as fleet:
        cold = []
        for event in fleet.events(prompt, 500, extra_headers={"Authorization": "Bearer mine"}):
            if not cold:
                fleet.process.terminate()
            cold += event["token_ids"]
        assert (len(cold), fleet.process.wait()) == (500, 0)
        assert "Restarting" not in fleet.log()
    with Fleet(folder, *flags, *disk) as fleet:
        stranger, warm = ask(fleet, "theirs"), ask(fleet, "mine")
        (worker,) = eventually(lambda: [w for w in fleet.workers("mine") if w["generation_tokens"] == 16])

    assert (stranger.cached_tokens, warm.cached_tokens) == (0, 10 * PAGE)
    assert worker["prompt_tokens_by_source"] == {"disk": 10 * PAGE, "computed": 10 * PAGE + 2}
    assert worker["capacity_bytes"]["disk"] == 8 * 2**20
    assert warm.token_ids == cold[:8]
    assert_greedy(reference, warm)
