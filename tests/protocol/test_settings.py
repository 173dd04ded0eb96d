import pytest
from pydantic import ValidationError

from kvferry_protocol.settings import ApiSettings, EngineSettings, WorkerSettings
from kvferry_protocol.sizes import format_size, parse_size


@pytest.mark.parametrize("text", ["4Gi", "4GiB", "4 gib", "4096MiB\r\n", "4294967296", "4.294967296GB"])
def test_sizes_are_read_as_people_type_them(text):
    assert EngineSettings(kv_cache_size=text).kv_cache_size == 2**32


@pytest.mark.parametrize("text", ["", "lots", "-1Gi", "0", "4 Gigs"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(ValidationError, match="kv_cache_size"):
        EngineSettings(kv_cache_size=text)


@pytest.mark.parametrize("size", [1, 1023, 1025, 368_640 * 513, 2**40 + 1])
def test_a_printed_size_is_enough_when_pasted_back(size):
    assert size <= parse_size(format_size(size)) <= size * 1.11


def test_a_secret_loses_its_trailing_newline_and_is_never_printed():
    settings = WorkerSettings(model="m", fleet_secret="hunter2\n")
    assert settings.fleet_secret.get_secret_value() == "hunter2"
    assert "hunter2" not in repr(settings)


def test_choices_are_read_in_any_case_and_a_template_keeps_its_whitespace():
    settings = WorkerSettings(model="m", fleet_secret="s", dtype="Half", log_level="INFO\n")
    assert (settings.dtype, settings.log_level) == ("float16", "info")
    assert ApiSettings(chat_template="{{ x }}\nAssistant: ").chat_template.endswith(": ")


def test_an_empty_host_is_refused_and_not_taken_for_every_address():
    with pytest.raises(ValidationError, match="host"):
        WorkerSettings(model="m", fleet_secret="s", host="")
