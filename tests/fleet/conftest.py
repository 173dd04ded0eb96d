"""The fleet that most tests share: a tiny random model whose every prompt goes through prefill and decode."""

import json
import shutil

import pytest

from tests.fleet.harness import DEFAULT_TOP_K, MAX_MODEL_LEN, Fleet

# Hermes calls, and reasoning for a request that asks for it.
TEMPLATE = """
{%- if tools %}<|im_start|>system
Put a call between <tool_call> and </tool_call>. {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content or "" }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
<think>{% if not enable_thinking %}</think>{% endif %}{% endif %}"""


@pytest.fixture(scope="session")
def model_folder(tiny_llama, tmp_path_factory):
    folder = shutil.copytree(tiny_llama[0], tmp_path_factory.mktemp("shared-fleet"), dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    defaults = {"eos_token_id": 2, "do_sample": True, "top_k": DEFAULT_TOP_K}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    return folder


@pytest.fixture(scope="session")
def running(model_folder):
    flags = f"--dtype float32 --disaggregate always --max-num-batched-tokens 32 --max-model-len {MAX_MODEL_LEN}"
    with Fleet(model_folder, *flags.split(), "--kv-cache-size", "16MiB") as fleet:
        yield fleet


@pytest.fixture
def fleet(running):
    yield running
    running.work()  # no test may leave a page pinned


@pytest.fixture
def reference(tiny_llama):
    return tiny_llama[1]


@pytest.fixture(scope="session")
def tokenizer(model_folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model_folder)
