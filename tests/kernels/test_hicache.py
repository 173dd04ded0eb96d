"""The row copies: every form on every backend, and what they refuse."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from kvferry_kernels.hicache import LayerTable, copy_all_layers, copy_all_layers_mla, copy_one_layer, copy_one_layer_mla
from kvferry_kernels.hicache.plan import _copying_device
from tests.kernels.copy_cases import FORMS, ROWS, check_copy, check_copy_in_a_huge_buffer


@pytest.mark.parametrize("backend", [None, "reference"])
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("form", FORMS)
def test_the_host_copies_the_named_rows_and_no_others(form, rows, backend):
    check_copy(form, rows, backend)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("form", FORMS)
def test_triton_copies_the_named_rows_and_no_others(interpreter, form, rows):
    interpreter(check_copy, form, rows, "triton")


@pytest.mark.parametrize("max_blocks", [1, 1000])
def test_any_cap_on_thread_blocks_copies_everything(interpreter, max_blocks):
    interpreter(check_copy, "all_layers", "a_page_larger_than_a_tile", "triton", max_blocks=max_blocks)


def test_offsets_do_not_overflow_32_bits(interpreter):
    check_copy_in_a_huge_buffer()
    interpreter(check_copy_in_a_huge_buffer, "triton")


def copy_with_unchecked_indices():
    from kvferry_kernels.hicache import plan, triton

    dst, src = torch.zeros(8, 4), torch.arange(1.0, 9.0)[:, None].repeat(1, 4)
    parts = [(LayerTable([dst[2:6]]), LayerTable([src[2:6]]))]
    indices = torch.tensor([[-1, 4, 0, 1, 2], [0, 0, -1, 4, 3]])
    triton.run(plan.Copy(parts, *indices, dst.device, layers=1, row_bytes=16, max_blocks=2))
    return dst[:, 0].tolist()


def test_triton_skips_indices_that_only_the_device_can_see_are_out_of_range(interpreter):
    assert interpreter(copy_with_unchecked_indices) == [0, 0, 0, 0, 6, 0, 0, 0]


def test_strided_and_empty_indices_work():
    dst, src, indices = torch.zeros(4, 3), torch.rand(4, 3), torch.tensor([[0, 3], [2, 1]], dtype=torch.int32)
    copy_one_layer_mla(dst, indices[0, :0], src, indices[0, :0])
    assert not dst.any()
    copy_one_layer_mla(dst, indices[:, 0], src, indices[:, 1])
    assert torch.equal(dst[[0, 2]], src[[3, 1]])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"v_src": torch.zeros(4, 6)}, ValueError, r"v_src has rows of shape \(6,\), but k_dst has \(8,\)"),
        ({"k_src": torch.zeros(4, 8).half()}, TypeError, "k_src is torch.float16, but k_dst is torch.float32"),
        ({"k_src": torch.zeros(8, 4).T}, ValueError, "each row of a buffer must be contiguous"),
        ({"k_src": torch.tensor(1.0)}, ValueError, "not a scalar"),
        ({"k_src": [[0.0] * 8]}, TypeError, "must be a tensor, not list"),
        ({"v_dst": torch.zeros(8).expand(4, 8)}, ValueError, "the rows of v_dst overlap"),
        ({"v_dst": torch.zeros(4, 8, device="meta")}, ValueError, "v_dst is on meta"),
        ({"v_dst": torch.zeros(3, 8)}, IndexError, "dst_indices holds 3, but v_dst has 3 rows"),
        ({"src_indices": torch.tensor([0, -1])}, IndexError, "src_indices holds -1"),
        ({"src_indices": torch.tensor([0])}, ValueError, "dst_indices has 2 entries, but src_indices has 1"),
        ({"src_indices": torch.tensor([[0], [1]])}, ValueError, "src_indices must have one dimension"),
        ({"dst_indices": torch.tensor([0.0, 1.0])}, TypeError, "int32 or int64 tensor, not torch.float32"),
        ({"dst_indices": [0, 1]}, TypeError, "int32 or int64 tensor, not list"),
        ({"max_blocks": 0}, ValueError, "max_blocks must be at least 1"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_copied(change, error, message):
    arguments = {name: torch.zeros(4, 8) for name in ("k_dst", "v_dst")}
    arguments |= {name: torch.ones(4, 8) for name in ("k_src", "v_src")}
    arguments |= {"dst_indices": torch.tensor([0, 3]), "src_indices": torch.tensor([1, 2])}
    with pytest.raises(error, match=message):
        copy_one_layer(**arguments | change)
    assert not arguments["k_dst"].any()


def test_tables_must_agree_within_and_between_themselves():
    layers, indices = torch.zeros(3, 4, 8), torch.tensor([0])
    two, three = LayerTable(layers[:2].unbind()), LayerTable(layers.unbind())
    with pytest.raises(ValueError, match="at least one buffer"):
        LayerTable([])
    with pytest.raises(ValueError, match=r"layer 1 is .* strides \(16, 1\)"):
        LayerTable([layers[0], torch.zeros(4, 16)[:, :8]])
    with pytest.raises(ValueError, match="src has 3 layers, but dst has 2"):
        copy_all_layers_mla(two, indices, three, indices)
    with pytest.raises(TypeError, match="v_src must be a LayerTable, not Tensor"):
        copy_all_layers(three, three, indices, three, layers, indices)


def test_a_gpu_copies_only_from_itself_and_from_pinned_memory():
    def on(device, pinned=False):
        return SimpleNamespace(device=torch.device(device), pinned=pinned)

    indices = {"indices": on("cpu")}
    assert _copying_device({"dst": on("cpu", pinned=True), "src": on("cuda:1")}, indices) == torch.device("cuda:1")
    with pytest.raises(ValueError, match="dst is in pageable host memory"):
        _copying_device({"dst": on("cpu"), "src": on("cuda:0")}, indices)
    with pytest.raises(ValueError, match="src is on cuda:1, but the copy runs on cuda:0"):
        _copying_device({"dst": on("cuda:0"), "src": on("cuda:1")}, indices)


def test_a_copy_on_the_host_does_not_import_triton():
    program = (
        "import sys, torch; from kvferry_kernels.hicache import copy_one_layer_mla as copy;"
        "i = torch.tensor([0]); copy(torch.zeros(1), i, torch.ones(1), i); assert 'triton' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
