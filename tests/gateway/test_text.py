import json
import random
import shutil

import pytest
from tokenizers import Tokenizer, decoders, models

from kvferry_gateway.detokenizer import Detokenizer, Piece
from kvferry_gateway.errors import ApiError
from kvferry_gateway.logprobs import Spellings
from kvferry_gateway.model_text import GenerationConfig, ModelText, _read_config
from kvferry_gateway.requests import ChatBody, Prompt, parse
from kvferry_gateway.sampling import first_sampling
from kvferry_protocol.errors import SetupError

HELLO = [{"role": "user", "content": "Hello"}]


def detokenize(tokenizer, tokens, rng, context=(), stops=(), **options):
    """Feed `tokens` in random groups, and return the pieces."""
    detokenizer, pieces = Detokenizer(tokenizer, list(context), stops, **options), []
    while not (pieces and pieces[-1].finish_reason):
        count = rng.randint(1, 3)
        group, tokens = tokens[:count], tokens[count:]
        pieces.append(detokenizer.feed(group, None if tokens else "length"))
    return pieces


def joined(pieces):
    return "".join(piece.text for piece in pieces)


@pytest.fixture
def sentencepiece():
    """A tokenizer in the style of Llama 2's, which has tokens for bytes and drops the space that starts a text."""
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁one": 256, "▁two": 257}
    tokenizer = Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.fixture
def folder(smol_folder, tmp_path):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smol_folder / name, tmp_path)
    return tmp_path


def test_characters_split_over_tokens_arrive_whole(tokenizer):
    text = "漢字と 👩‍👩‍👧 emoji, ñ"
    assert joined(detokenize(tokenizer, tokenizer.encode(text).ids, random.Random(0))) == text


def test_pieces_join_to_the_one_shot_text_for_any_tokens(tokenizer):
    rng = random.Random(0)
    for _ in range(500):
        # Low ids are special tokens and single bytes; the highest are padding that the tokenizer does not know.
        tokens = [rng.randrange(rng.choice([260, 260, 49200])) for _ in range(rng.randint(1, 20))]
        pieces = detokenize(tokenizer, tokens, rng, hidden=frozenset(range(17)))
        assert joined(pieces) == tokenizer.decode(tokens)
        assert [token for piece in pieces for token in piece.tokens] == tokens


def test_a_long_run_of_broken_characters_is_not_all_held_back(tokenizer):
    rng, spellings = random.Random(0), Spellings(tokenizer)
    broken = [token for token in range(49152) if spellings[token].decode(errors="replace").endswith("\ufffd")]
    for _ in range(100):
        tokens = rng.choices(broken, k=rng.randint(60, 200)) + tokenizer.encode(rng.choice(["", "漢 ok"])).ids
        assert joined(detokenize(tokenizer, tokens, rng)) == tokenizer.decode(tokens)
    lead = tokenizer.encode("漢").ids[0]
    assert len(Detokenizer(tokenizer, [], []).feed([lead] * 1000, None).text) > 900


def test_a_tokens_bytes_join_to_the_text(tokenizer, sentencepiece):
    text = "<|im_start|>漢字 👩‍👧\n\t\x00 \xad ñ"
    assert b"".join(map(Spellings(tokenizer).__getitem__, tokenizer.encode(text).ids)) == text.encode()
    assert [Spellings(sentencepiece)[token] for token in (0xC3, 256, 999)] == [b"\xc3", b" one", b""]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"min_tokens": 2}, "one "),
        ({"min_tokens": 3}, "one two three one "),
        ({"min_tokens": 3, "include_stop": True}, "one two three one two th"),
        ({"min_tokens": 6}, "one two three one two three four"),
    ],
)
def test_a_stop_string_counts_only_after_min_tokens(tokenizer, options, expected):
    tokens = tokenizer.encode("one two three one two three four").ids
    stops = ["two th", "two three!"]
    assert joined(detokenize(tokenizer, tokens, random.Random(0), stops=stops, **options)) == expected


def test_text_ends_before_the_first_stop_and_is_whole_if_none_completes(tokenizer):
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices("ab é漢", k=24))
        stops = ["".join(rng.choices("ab é漢", k=rng.randint(2, 4))) for _ in range(2)]
        tokens = tokenizer.encode(text).ids
        prefixes = (tokenizer.decode(tokens[:count]) for count in range(len(tokens) + 1))
        seen = next((prefix for prefix in prefixes if any(stop in prefix for stop in stops)), None)
        pieces = detokenize(tokenizer, tokens, rng, stops=stops)
        expected = text if seen is None else seen[: min(seen.index(stop) for stop in stops if stop in seen)]
        assert (joined(pieces), pieces[-1].finish_reason) == (expected, "length" if seen is None else "stop")


def test_only_text_that_could_start_a_stop_is_held_back(tokenizer):
    detokenizer = Detokenizer(tokenizer, [], ["two three"])
    texts = [detokenizer.feed([token], None).text for token in tokenizer.encode("one two four").ids]
    assert texts == ["one", " ", "two four"]


def test_the_stopping_token_is_counted_but_not_shown(tokenizer):
    tokens = tokenizer.encode("one two").ids
    assert Detokenizer(tokenizer, [], []).feed(tokens, "stop") == Piece("one", tokens, "stop")


def test_a_completion_keeps_the_space_after_its_prompt(sentencepiece):
    assert joined(detokenize(sentencepiece, [257], random.Random(0), context=[256])) == " two"


def test_a_prompt_that_ends_inside_a_character_is_not_repeated(tokenizer):
    *prompt, last = tokenizer.encode("prompt 漢").ids
    assert "prompt" not in joined(detokenize(tokenizer, [last], random.Random(0), context=prompt))


def test_a_stray_byte_does_not_end_the_answer(sentencepiece):
    tokens = [256, *"é".encode(), 0xFF, 257, 256]
    assert joined(detokenize(sentencepiece, tokens, random.Random(0))) == "oneé\ufffd two one"


def test_defaults_and_end_tokens_come_from_the_generation_config(folder):
    config = {"eos_token_id": [7, 8], "temperature": 0.6, "top_p": 0.9, "top_k": 20, "max_new_tokens": 50}
    (folder / "generation_config.json").write_text(json.dumps(config))
    text = ModelText(folder)

    def sampling(**fields):
        chosen = first_sampling(parse(ChatBody, {"messages": HELLO, **fields}), Prompt([5]), text, 4096, 49152)
        return chosen.temperature, chosen.top_p, chosen.top_k, chosen.max_tokens, chosen.stop_token_ids

    assert sampling() == (0.6, 0.9, 20, 50, {2, 7, 8})
    assert sampling(temperature=0, top_p=1, top_k=0, max_tokens=99) == (0, 1, 0, 99, {2, 7, 8})


def test_a_model_can_default_to_greedy_and_to_penalties(folder):
    (folder / "generation_config.json").write_text('{"do_sample": false, "repetition_penalty": 1.1, "min_p": 0.05}')
    text = ModelText(folder)
    for fields in ({}, {"temperature": 0.5, "repetition_penalty": 1, "min_p": 0}):
        chosen = first_sampling(parse(ChatBody, {"messages": HELLO, **fields}), Prompt([5]), text, 4096, 49152)
        expected = tuple(fields.values()) or (0, 1.1, 0.05)
        assert (chosen.temperature, chosen.repetition_penalty, chosen.min_p) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": float("nan")},
        {"presence_penalty": float("nan")},
        {"logit_bias": {5: float("nan")}},
        {"repetition_penalty": float("inf")},
        {"min_tokens": 2**70},
        {"cache_salt": "\ud800"},
        {"user": object()},
    ],
)
def test_a_body_from_python_is_held_to_the_same_ranges(fields):
    with pytest.raises(ApiError):
        parse(ChatBody, {"messages": HELLO, **fields})


def test_without_a_generation_config_end_tokens_come_from_the_text_model(folder):
    (folder / "config.json").write_text(json.dumps({"eos_token_id": None, "text_config": {"eos_token_id": 0}}))
    assert ModelText(folder).eos_ids == {0, 2}


def test_a_default_that_is_out_of_range_fails_at_start(folder):
    (folder / "generation_config.json").write_text('{"top_p": 90}')
    with pytest.raises(SetupError, match=r"generation_config\.json.*top_p"):
        ModelText(folder)


def test_a_chat_template_is_text_or_a_file(folder):
    template = "{% for message in messages %}\n{{ message.content }}{{ eos_token }}{% endfor %}\n"
    (folder / "mine.txt").write_bytes(template.replace("\n", "\r\n").encode("utf-8-sig"))
    for given in (template, str(folder / "mine.txt")):
        assert ModelText(folder, given).render(HELLO) == "Hello<|im_end|>"


@pytest.mark.parametrize(("template", "cause"), [("{% if %}", "not valid Jinja"), ("missing.jinja", "readable file")])
def test_a_broken_template_fails_at_start(folder, template, cause):
    with pytest.raises(SetupError, match=cause):
        ModelText(folder, template)


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{{ raise_exception('roles must alternate') }}", "roles must alternate"), ("{{ messages.pop() }}", "unsafe")],
)
def test_a_templates_refusal_reaches_the_client(folder, template, cause):
    with pytest.raises(ApiError, match=cause):
        ModelText(folder, template).render(HELLO)


def test_a_model_without_a_template_names_the_way_out(folder):
    (folder / "tokenizer_config.json").write_text("{}")
    with pytest.raises(ApiError, match="--chat-template"):
        ModelText(folder).render(HELLO)


def test_a_model_without_a_tokenizer_fails_at_start(folder):
    (folder / "tokenizer.json").unlink()
    with pytest.raises(SetupError, match="tokenizer"):
        ModelText(folder)


def test_a_default_temperature_that_no_worker_takes_stops_start_up(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"temperature": 101}')
    with pytest.raises(SetupError, match="temperature"):
        _read_config(tmp_path / "generation_config.json", GenerationConfig)
