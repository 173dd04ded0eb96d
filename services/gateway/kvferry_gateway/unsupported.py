"""Options of OpenAI's and other servers' that would change the answer, and that kvferry does not have.

Each is listed with the values at which it does nothing, and is refused at any other. A field that is listed nowhere is
ignored, since clients send many that mean nothing to a model.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kvferry_gateway.errors import ApiError

Unsupported = Mapping[str, tuple[Any, ...]]


def _each(names: str, *harmless: Any) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(names.split(), harmless)


EVERYWHERE: Unsupported = {
    # OpenAI
    "suffix": ("",),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    **_each("audio web_search_options"),
    # vLLM
    **_each("prompt_logprobs truncate_prompt_tokens prompt_embeds chat_template allowed_token_ids"),
    **_each("thinking_token_budget guided_whitespace_pattern structural_tag"),
    **_each("use_beam_search return_tokens_as_token_ids", False),
    **_each("bad_words documents logits_processors logprob_token_ids", []),
    "length_penalty": (1,),
    "include_reasoning": (True,),
    # SGLang
    **_each("lora_path custom_logit_processor input_ids input_embeds image_data audio_data video_data", "", []),
    **_each("stop_regex sampling_params", "", [], {}),
    **_each("no_stop_trim return_hidden_states", False),
    "separate_reasoning": (True,),
    "min_new_tokens": (0,),
    # llama.cpp and the servers that follow it
    **_each("repeat_penalty typical_p typ_p tfs_z tfs", 1),
    **_each("mirostat mirostat_mode dynatemp_range xtc_probability dry_multiplier top_a n_probs n_indent", 0),
    **_each("top_n_sigma", -1, 0),
    **_each("n_predict num_predict", -1),
    **_each("lora", []),
    # Text Generation Inference and transformers
    **_each("max_new_tokens truncate"),
    **_each("stop_sequences", []),
    **_each("watermark return_full_text", False),
    **_each("no_repeat_ngram_size top_n_tokens penalty_alpha", 0),
    **_each("num_beams num_return_sequences guidance_scale", 1),
    # Ollama
    **_each("options format system template images", "", [], {}),
    "think": (),
}
IN_COMPLETIONS: Unsupported = {
    **EVERYWHERE,
    **_each("tools functions", []),
    **_each("tool_choice function_call", "none", "auto"),
    "top_logprobs": (0,),
    "reasoning_effort": (),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
}
# The last two belong in `chat_template_kwargs` and `reasoning_effort`.
IN_CHAT: Unsupported = {**EVERYWHERE, "echo": (False,), "enable_thinking": (), "reasoning": ({},)}


def unsupported(message: str, param: str) -> ApiError:
    return ApiError(message, code="unsupported_parameter", param=param)


def refuse(fields: Mapping[str, Any], options: Unsupported) -> None:
    for name, value in fields.items():
        if name in options and value not in options[name]:
            raise unsupported(f"{name} is not supported; leave it out", name)
