"""Turns a `quantization_config`, or `--quantization`, into a scheme. What cannot be held exactly is refused here.

It needs only the config, so the refusal comes before any weights are downloaded.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvferry_engine.models.checkpoint import text_model_name
from kvferry_kernels.matrices import GROUP_STEP, Format
from kvferry_protocol.errors import SetupError

_VOCABULARY = r".*(embed_tokens\w*|lm_head)$"
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


@dataclass(frozen=True, slots=True)
class Kind:
    """A format, and how many columns and rows share a scale. 0 is all of them."""

    format: Format
    group: int = 0
    rows: int = 1


Rule = tuple[str, Kind | None]  # a pattern for the names of modules, and how those are stored


@dataclass(frozen=True, slots=True)
class Scheme:
    method: str = ""  # the checkpoint's quant_method; none if its weights are plain
    rules: tuple[Rule, ...] = ()  # the first that matches decides

    @property
    def kinds(self) -> list[Kind]:
        return [kind for _, kind in self.rules if kind]

    def kind_of(self, module: str) -> Kind | None:
        """For weights that are made here. Of those that are read, the tensors themselves say more than any config."""
        return next((kind for pattern, kind in self.rules if re.match(pattern, module)), None)


PLAIN = Scheme()
# The embedding and the head lose the most by rounding: in SmolLM2, groups in them halve the whole of int8's error.
_WHILE_LOADING = {
    kind.format: Scheme("", ((_VOCABULARY, Kind("int8", 128)), ("", kind)))
    for kind in (Kind("int8"), Kind("fp8"), Kind("int4", 64))
}


def choose_scheme(fields: dict[str, Any], quantization: Format | None = None) -> Scheme:
    """`fields` are those of config.json."""
    text = fields.get("text_config") or fields
    config = fields.get("quantization_config") or text.get("quantization_config")
    older = fields.get("compression_config")  # where compressed-tensors wrote at first
    if not config and isinstance(older, dict) and older.get("config_groups"):
        config = older | {"quant_method": "compressed-tensors"}
    if not config:
        return _WHILE_LOADING[quantization] if quantization else PLAIN
    try:
        scheme = _METHODS[_choice(config, "quant_method", None, *_METHODS)](config)
        for pattern, _ in scheme.rules:
            re.compile(pattern)
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise SetupError(f"the quantization_config is not valid: {error!r}") from error
    reordered = config.get("desc_act") and not config.get("static_groups") and any(kind.group for kind in scheme.kinds)
    if reordered and any(text.get(name) for name in _EXPERT_COUNTS):
        raise SetupError("the quantization_config's desc_act (act-order) is not supported in a model with experts")
    formats = sorted({kind.format for kind in scheme.kinds})
    if quantization and quantization not in formats:
        raise SetupError(
            f"--quantization is {quantization} but the checkpoint is already {' and '.join(formats)} "
            f"({config['quant_method']}); leave the flag out, or give a 16-bit checkpoint"
        )
    return scheme


def config_beside(folder: Path) -> dict[str, Any]:
    """The quantization_config of an older AutoGPTQ or AutoAWQ checkpoint, which has it in a file of its own."""
    for path in (folder / "quantize_config.json", folder / "quant_config.json"):
        if not path.is_file():
            continue
        try:
            config = {**json.loads(path.read_bytes())}
        except (ValueError, TypeError) as error:
            raise SetupError(f"{path} is not a JSON object: {error}") from error
        if "w_bit" in config:
            return config | {"quant_method": "awq", "bits": config["w_bit"], "group_size": config.get("q_group_size")}
        return config | {"quant_method": config.get("quant_method") or ("awq" if "zero_point" in config else "gptq")}
    raise SetupError(
        "the checkpoint has packed weights (qweight), but no quantization_config in config.json, "
        "and neither a quantize_config.json nor a quant_config.json"
    )


def _choice(config: dict[str, Any], field: str, default: Any, *supported: Any, where: str = "") -> Any:
    value = default if config.get(field) is None else config[field]
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        raise SetupError(
            f"the quantization_config's {field} is {value!r}, which is not supported{where}; "
            f"these are: {', '.join(map(str, supported))}"
        )
    return value


def _group(size: object, field: str = "group_size") -> int:
    if size in (None, -1):
        return 0
    if not isinstance(size, int) or size < 1 or size % GROUP_STEP:
        raise SetupError(
            f"the quantization_config's {field} is {size!r}, which is not supported; multiples of {GROUP_STEP} are"
        )
    return size


def _block(format: Format, block: list[int], field: str) -> Kind:
    rows, columns = block
    return Kind(format, _group(columns, field), max(int(rows), 0))


def _pattern(target: str) -> str:
    if target == "Linear":
        return "(?!.*embed_tokens)"
    if target == "Embedding":
        return ".*embed_tokens"
    if target.startswith("re:"):
        return target.removeprefix("re:")
    return r"(.*\.)?" + re.escape(text_model_name(target)).replace(r"\*", ".*") + r"(\.|$)"


def _linears(config: dict[str, Any], *rules: Rule) -> tuple[Rule, ...]:
    """The rules, less the modules that the config leaves alone."""
    left = [*(config.get("modules_to_not_convert") or ()), *(config.get("ignored_layers") or ())]
    vocabulary = _pattern("Embedding") if config.get("lm_head") else _VOCABULARY
    return ((vocabulary, None), *((_pattern(name), None) for name in left), *rules)


def _fp8(config: dict[str, Any]) -> Scheme:
    _choice(config, "fmt", "e4m3", "e4m3")
    _choice(config, "scale_fmt", "float", "float", "ue8m0")
    block = config.get("weight_block_size")
    return Scheme("fp8", _linears(config, ("", _block("fp8", block, "weight_block_size") if block else Kind("fp8"))))


def _mxfp4(config: dict[str, Any]) -> Scheme:
    return Scheme("mxfp4", _linears(config, (r".*\.experts\.", Kind("fp4", 32))))


def _awq(config: dict[str, Any]) -> Scheme:
    _choice(config, "bits", 4, 4, where=" in AWQ")
    for field in ("version", "format"):
        _choice(config, field, "gemm", "gemm", where=" in AWQ")
    if config.get("backend") == "llm-awq":
        raise SetupError("the quantization_config's backend is 'llm-awq', whose packing is not supported")
    return Scheme("awq", _linears(config, ("", Kind("int4", _group(config.get("group_size", 128))))))


def _gptq(config: dict[str, Any]) -> Scheme:
    def kind(config: dict[str, Any]) -> Kind:
        bits = _choice(config, "bits", None, 4, 8, where=" in GPTQ")
        if bits == 8:
            _choice(config, "sym", True, True, where=" in 8 bits")
        return Kind("int4" if bits == 4 else "int8", _group(config.get("group_size", 128)))

    _choice(config, "pack_dtype", "int32", "int32")
    _choice(config, "is_marlin_format", False, False)
    field = "checkpoint_format" if config.get("checkpoint_format") else "format"
    version = _choice(config, field, "gptq", "gptq", "gptq_v2")
    exceptions = [
        (pattern[2:], None) if pattern.startswith("-:") else (pattern.removeprefix("+:"), kind(config | changes))
        for pattern, changes in (config.get("dynamic") or {}).items()
    ]
    return Scheme(version, _linears(config, *exceptions, ("", kind(config))))


def _compressed_tensors(config: dict[str, Any]) -> Scheme:
    packings = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "mixed-precision", "dense")
    _choice(config, "format", "dense", *packings)
    _choice(config.get("sparsity_config") or {}, "format", "dense", "dense", where=" in sparsity_config")
    if config.get("transform_config"):
        raise SetupError("the quantization_config has a transform_config (rotations), which is not supported")
    rules: list[Rule] = []
    for group in (config.get("config_groups") or {}).values():
        _choice(group, "format", "dense", *packings)
        if group.get("weights"):
            rules += [(target, _compressed_kind(group["weights"])) for target in group["targets"]]
    rules.sort(key=lambda rule: rule[0] in ("Linear", "Embedding"))  # a name goes before a class
    ignored = [(name, None) for name in config.get("ignore") or ()]
    return Scheme("compressed-tensors", tuple((_pattern(target), kind) for target, kind in (*ignored, *rules)))


def _compressed_kind(weights: dict[str, Any]) -> Kind:
    format: Format
    if _choice(weights, "type", "int", "int", "float") == "float":
        _choice(weights, "num_bits", 8, 8, where=" in floats")
        format = "fp8"
    else:
        format = "int4" if _choice(weights, "num_bits", 8, 4, 8) == 4 else "int8"
    if format != "int4":
        _choice(weights, "symmetric", True, True, where=" in 8 bits")
    if _choice(weights, "strategy", "group", "tensor", "channel", "group", "block") == "block":
        return _block(format, weights["block_structure"], "block_structure")
    return Kind(format, _group(weights.get("group_size")))


_METHODS: dict[str, Callable[[dict[str, Any]], Scheme]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
}
