"""What every comparison of a backend with the reference needs."""

from itertools import accumulate

import torch

from kvferry_kernels.interface import Batch
from kvferry_kernels.reference import ReferenceKernels

CPU = torch.device("cpu")
TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}  # 16-bit: three units in the last place


def ints(values, device=CPU):
    return torch.tensor(values, dtype=torch.int32, device=device)


def make_batch(singles, chunks, device):
    """Each run of rows is `(seat, first position, rows)`."""
    runs = [*singles, *chunks]
    single_rows = sum(rows for _, _, rows in singles)
    return Batch(
        positions=ints([first + row for _, first, rows in runs for row in range(rows)], device),
        seats=ints([seat for seat, _, rows in runs for _ in range(rows)], device),
        single_rows=single_rows,
        chunk_starts=ints(list(accumulate((rows for _, _, rows in chunks), initial=single_rows)), device),
        longest_chunk=max((rows for _, _, rows in chunks), default=0),
    )


def run(kernels, operation):
    return kernels.run(operation).to(CPU, copy=True)


def activation_dtype(kernels):
    weight, tokens = kernels.pack(torch.zeros(16, 16)), ints([0], kernels.device)
    return kernels.run(lambda: kernels.embed(tokens, weight)).dtype


def place(x, device):
    """A copy of `x` whose rows are not adjacent, with NaN between them, as when x is a slice of a wider activation."""
    size = x[0].numel()
    wide = torch.full((len(x), size + 32), torch.nan, dtype=x.dtype, device=device)
    return wide[:, 16 : 16 + size].view(x.shape).copy_(x)


def assert_close(actual, expected, *dtypes):
    """Equal within the rounding of the coarsest dtype that the values passed through."""
    tolerance = max(TOLERANCE[dtype] for dtype in (expected.dtype, *dtypes))
    torch.testing.assert_close(actual.cpu(), expected, rtol=tolerance, atol=tolerance)


def both(kernels):
    return kernels, ReferenceKernels(CPU, kernels.dtype)


def seeded(check, *arguments, **options):
    def case(kernels):
        torch.manual_seed(0)
        check(kernels, *arguments, **options)

    return case
