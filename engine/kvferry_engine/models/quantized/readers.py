"""Rewrites the tensors of each published format as a `Quantized` matrix, without rounding.

The tensors that a module has decide how it is read, so one that was left plain needs no rule. Values on the meta
device are never looked at.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvferry_engine.models.checkpoint import FLOATS, Checkpoint, typed
from kvferry_engine.models.quantized.schemes import Kind, Scheme
from kvferry_kernels.matrices import Format, Matrix, Quantized
from kvferry_kernels.ranks import ALONE, Ranks
from kvferry_protocol.errors import SetupError

_BYTE_FORMATS: dict[torch.dtype, Format] = {torch.float8_e4m3fn: "fp8", torch.int8: "int8"}
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its eight outputs


@dataclass(frozen=True, slots=True)
class Reader:
    checkpoint: Checkpoint
    scheme: Scheme
    ranks: Ranks = ALONE  # they share the search for NaN, so that none reads all the weights

    def has(self, module: str) -> bool:
        return any(self.checkpoint.has(f"{module}.{name}") for name in ("weight", "qweight", "weight_packed"))

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        method, has = self.scheme.method, self.checkpoint.has
        if method == "awq" and has(f"{module}.qweight"):
            return self._awq(module, outputs, inputs)
        if method in ("gptq", "gptq_v2") and has(f"{module}.qweight"):
            return self._gptq(module, outputs, inputs)
        if method == "compressed-tensors" and has(f"{module}.weight_packed"):
            return self._packed(module, outputs, inputs)
        return self._unpacked(f"{module}.weight", (outputs, inputs), transposed=False)

    def stack(self, name: str, count: int, outputs: int, inputs: int, *, transposed: bool) -> Matrix:
        """From one tensor for all experts, which is `[count, inputs, outputs]` if `transposed`."""
        if self.scheme.method == "mxfp4" and self.checkpoint.has(f"{name}_blocks"):
            blocks = typed(self.checkpoint, f"{name}_blocks", (count, outputs, inputs // 32, 16), (torch.uint8,))
            scales = typed(self.checkpoint, f"{name}_scales", (count, outputs, inputs // 32), (torch.uint8,))
            return Quantized("fp4", blocks.flatten(-2), scales, 32)
        return self._unpacked(name, (count, outputs, inputs), transposed=transposed)

    def _unpacked(self, name: str, shape: tuple[int, ...], *, transposed: bool) -> Matrix:
        """Plain weights, or a byte for each."""
        formats = {kind.format for kind in self.scheme.kinds} if self.scheme.method else set()
        dtypes = (*FLOATS, *(dtype for dtype, format in _BYTE_FORMATS.items() if format in formats))
        codes = typed(self.checkpoint, name, (*shape[:-2], shape[-1], shape[-2]) if transposed else shape, dtypes)
        if codes.dtype in FLOATS:
            return codes.mT if transposed else codes
        format = _BYTE_FORMATS[codes.dtype]
        if format == "fp8" and not codes.is_meta and _has_nan(codes.tensor_split(self.ranks.size)[self.ranks.rank]):
            raise SetupError(f"the checkpoint's {name} has NaN in it")
        scales_name = f"{name}_scale_inv" if self.checkpoint.has(f"{name}_scale_inv") else f"{name}_scale"
        scales = self._scales(scales_name, len(shape))
        # fbgemm_fp8 keeps a scale for each output in whichever dimension, however the weights lie.
        if transposed and scales.shape[-2:] != (shape[-2], 1):
            scales = scales.mT
        matrix = self._scaled(scales_name, format, codes.mT if transposed else codes, scales)
        return self._reordered(matrix, f"{name}_g_idx")

    def _packed(self, module: str, outputs: int, inputs: int) -> Quantized:
        """compressed-tensors packs along the inputs, with half of the range added to each code."""
        format, words = self._words(f"{module}.weight_packed", outputs, inputs, transposed=False)
        scales, zeros = self._scales(f"{module}.weight_scale", 2), None
        if format == "int4" and self.checkpoint.has(name := f"{module}.weight_zero_point"):
            stored = typed(self.checkpoint, name, None, (torch.int32, torch.int8))
            if stored.dtype == torch.int32:  # packed along the outputs
                stored = typed(self.checkpoint, name, (-(-len(scales) // 8), scales.shape[1]), (torch.int32,))
                zeros = _nibbles(_bytes(stored.T)).T[: len(scales)]
            else:
                zeros = (stored + 8).to(torch.uint8).view(scales.shape)
        matrix = self._scaled(f"{module}.weight_scale", format, _codes(format, words, inputs), scales, zeros)
        return self._reordered(matrix, f"{module}.weight_g_idx")

    def _gptq(self, module: str, outputs: int, inputs: int) -> Quantized:
        format, words = self._words(f"{module}.qweight", outputs, inputs, transposed=True)
        scales, per_word = self._scales(f"{module}.scales", 2).T, 8 if format == "int4" else 4
        zeros = typed(self.checkpoint, f"{module}.qzeros", (scales.shape[1], -(-outputs // per_word)), (torch.int32,))
        if self.scheme.method == "gptq":  # the first version stores each zero less one, borrowing within the word
            zeros = zeros + (0x11111111 if format == "int4" else 0x01010101)
        zeros = (_nibbles(_bytes(zeros)) if format == "int4" else _bytes(zeros)).T[:outputs]
        if format == "int8" and not zeros.is_meta and (zeros != 128).any():
            raise SetupError(f"the checkpoint's {module}.qzeros are asymmetric, which is not supported in 8 bits")
        matrix = self._scaled(f"{module}.scales", format, _codes(format, words, inputs), scales, zeros)
        return self._reordered(matrix, f"{module}.g_idx")

    def _awq(self, module: str, outputs: int, inputs: int) -> Quantized:
        """AWQ packs along the outputs."""

        def by_output(nibbles: Tensor) -> Tensor:
            return nibbles.T.unflatten(0, (-1, 8))[:, _AWQ_PLACES].flatten(0, 1)

        stored = _bytes(typed(self.checkpoint, f"{module}.qweight", (inputs, outputs // 8), (torch.int32,)))
        even, odd = stored[::2], stored[1::2]
        codes = by_output(torch.stack((even & 15 | odd << 4, even >> 4 | odd & 240), -1).flatten(-2))
        scales = self._scales(f"{module}.scales", 2).T
        zeros = typed(self.checkpoint, f"{module}.qzeros", (scales.shape[1], outputs // 8), (torch.int32,))
        return self._scaled(f"{module}.scales", "int4", codes, scales, by_output(_nibbles(_bytes(zeros))))

    def _words(self, name: str, outputs: int, inputs: int, *, transposed: bool) -> tuple[Format, Tensor]:
        """Integer codes packed along the inputs. A config may mix widths, so the shape tells which these have."""
        stored = typed(self.checkpoint, name, None, (torch.int32,))
        words = stored.t() if transposed else stored
        for kind in self.scheme.kinds:
            if kind.format != "fp8" and words.shape == (outputs, -(-inputs // (8 if kind.format == "int4" else 4))):
                return kind.format, words
        raise SetupError(
            f"the checkpoint's {name} is {list(stored.shape)}, "
            f"which is not {outputs} by {inputs} weights of the bits in its quantization_config"
        )

    def _scales(self, name: str, dimensions: int) -> Tensor:
        scales = typed(self.checkpoint, name, None, (*FLOATS, torch.float8_e8m0fnu, torch.uint8))
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
        return scales.float().view(*scales.shape, *[1] * (dimensions - scales.dim()))

    def _scaled(
        self, name: str, format: Format, codes: Tensor, scales: Tensor, zeros: Tensor | None = None
    ) -> Quantized:
        """Give each output its own scales, from those of the tensor, channel, group or block that the shape fits."""
        outputs, inputs = codes.shape[-2], codes.shape[-1] * (2 if format == "int4" else 1)
        for kind in (*self.scheme.kinds, Kind(format), Kind(format, rows=0)):
            rows, group = kind.rows or outputs, min(kind.group or inputs, inputs)
            grid = (*codes.shape[:-2], -(-outputs // rows), -(-inputs // group))
            if kind.format == format and scales.shape == grid:
                break
        else:
            raise SetupError(
                f"the checkpoint's {name} does not fit {outputs} by {inputs} weights "
                "in the groups or blocks of its quantization_config"
            )

        def spread(per_block: Tensor) -> Tensor:
            return per_block if rows == 1 else per_block.repeat_interleave(rows, -2)[..., :outputs, :]

        if format != "int4":
            return Quantized(format, codes, spread(scales), group)
        zeros = torch.full_like(scales, 8, dtype=torch.uint8) if zeros is None else zeros
        return Quantized(format, codes, spread(scales), group, spread(zeros))

    def _reordered(self, matrix: Quantized, name: str) -> Quantized:
        """With act-order, a group's inputs lie anywhere. Bring their columns together."""
        if not self.checkpoint.has(name):
            return matrix
        groups = typed(self.checkpoint, name, (matrix.columns,), (torch.int32, torch.int64)).long()
        in_turn = torch.arange(matrix.columns) // matrix.group
        if groups.is_meta or torch.equal(groups, in_turn) or (groups == -1).all():  # -1 is for no order
            return matrix
        order = groups.argsort(stable=True)
        if not torch.equal(groups[order], in_turn):
            raise SetupError(f"the checkpoint's {name} does not put {matrix.group} inputs in each group")
        if matrix.format == "int4":
            nibbles = _nibbles(matrix.codes)[:, order]
            codes = nibbles[:, ::2] | nibbles[:, 1::2] << 4
        else:
            codes = matrix.codes[:, order]
        return replace(matrix, codes=codes, order=order.int())


def _has_nan(codes: Tensor) -> bool:
    """FP8's two NaNs are the largest byte, read as signed and as unsigned."""
    return len(codes) > 0 and bool(codes.view(torch.int8).max() == 127 or codes.view(torch.uint8).max() == 255)


def _bytes(words: Tensor) -> Tensor:
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)


def _nibbles(pairs: Tensor) -> Tensor:
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)


def _codes(format: Format, words: Tensor, inputs: int) -> Tensor:
    return _bytes(words)[:, : inputs // 2] if format == "int4" else (_bytes(words)[:, :inputs] ^ 128).view(torch.int8)
