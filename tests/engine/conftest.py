import pytest

from tests.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny Llama, and transformers' model of it."""
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny_model(folder, vocab_size=512)
