import os
import subprocess
import sys

from kvferry_protocol.keys import page_id, page_keys, root_key, split_page_id

TOKENS = list(range(40))


def test_keys_are_equal_in_processes_with_different_hash_seeds():
    code = "from kvferry_protocol.keys import *; print(page_keys(root_key('model', b'salt'), range(40), 16))"
    printed = {
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}, text=True)
        for seed in ("1", "2")
    }
    assert printed == {f"{page_keys(root_key('model', b'salt'), TOKENS, 16)}\n"}


def test_a_key_depends_on_the_model_the_salt_and_the_whole_prefix():
    variants = [("a", b"", TOKENS), ("b", b"", TOKENS), ("a", b"salt", TOKENS), ("a", b"", [9, *TOKENS[1:]])]
    assert len({page_keys(root_key(model, salt), tokens, 16)[1] for model, salt, tokens in variants}) == 4


def test_keys_can_be_continued_from_any_page():
    first, second = page_keys(b"", TOKENS, 16)
    assert page_keys(first, TOKENS[16:], 16) == [second]
    assert split_page_id(page_id(second, 3)) == (second, 3)


def test_keys_stay_what_the_disk_caches_of_users_are_named_by():
    assert page_keys(root_key("model", b"salt"), TOKENS, 16)[1].hex() == "9f0873004371307a6ebbe88fd51d1f56"
