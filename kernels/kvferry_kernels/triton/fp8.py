"""FP8 (e4m3fn) on every card. A kernel is handed it as plain bytes, unless it only reads and the card can convert it.

An A100 has no FP8, and that of an MI300 is another format. Bytes mean the same everywhere, so pages can cross vendors.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvferry_kernels.triton.card import Card


def for_storing(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor


def for_loading(tensor: Tensor, card: Card) -> Tensor:
    return tensor if card.converts_fp8 else for_storing(tensor)


@triton.jit
def widened(stored: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """What was loaded through `for_loading`, exactly. As a byte, NaN reads as 480."""
    if stored.dtype == tl.uint8:
        # These are the bits of a float16 that is 256 times too small, once the second copy of the sign is cleared.
        bits = (stored.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
        stored = bits.to(tl.float16, bitcast=True) * 256.0
    return stored.to(DTYPE)


@triton.jit
def store(to: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """`tl.store` through `for_storing`. FP8 rounds to the nearest value, the even one on a tie, and saturates."""
    if to.dtype.element_ty == tl.uint8:
        wide = value.to(tl.float32)
        size = tl.minimum(tl.abs(wide), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        small = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # float32 steps by 2**-9 there, as FP8 does near 0
        code = tl.where(wide == wide, tl.where(size < 0.015625, small, normal), 0x7F)
        value = (code | ((wide.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
    tl.store(to, value, mask)
