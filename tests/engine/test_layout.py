import pytest

from kvferry_engine.cache.layout import LatentCache, LayerCache, Layout
from kvferry_protocol.reach import Chunked, Full, Sliding

MODELS = {
    "one-group": [LayerCache(Full(), 3, 64)] * 30,
    "alternating": [LayerCache(Sliding(128), 8, 64), LayerCache(Full(), 8, 64)] * 12,
    "five-of-six": ([LayerCache(Sliding(1024), 4, 256)] * 5 + [LayerCache(Full(), 4, 256)]) * 5
    + [LayerCache(Sliding(1024), 4, 256)] * 4,
    "tenfold": ([LayerCache(Sliding(1024), 8, 256)] * 5 + [LayerCache(Full(), 2, 512)]) * 5,
    "odd-sizes": [LayerCache(Chunked(64), 1, 48), LayerCache(Full(), 1, 32)] * 6,
}


@pytest.mark.parametrize("layers", MODELS.values(), ids=MODELS)
def test_layers_never_overlap_and_a_page_wastes_little(layers):
    layout = Layout(layers, 16, 2)
    taken = [
        (place.lane, place.slot, byte)
        for place in layout.places
        for byte in range(place.offset, place.offset + place.size, 512)
    ]
    assert len(set(taken)) == len(taken)
    assert all(lane < layout.lanes and slot < layout.slots and byte < layout.slot_bytes for lane, slot, byte in taken)
    needed = sum(2 * layer.kv_heads * layer.head_dim * 16 * 2 for layer in layers)
    assert needed <= layout.lanes * layout.block_bytes <= 1.03 * needed


def test_a_model_with_one_group_has_one_block_to_a_page():
    assert Layout(MODELS["one-group"], 16, 2).lanes == 1


def test_a_page_of_deepseek_v32_is_its_latents_and_index_keys_with_no_padding():
    layout = Layout([LatentCache(512, 64, 128)] * 61, 16, 2)
    assert (layout.lanes, layout.buffers, layout.block_bytes) == (1, 1, 16 * 85_888)
