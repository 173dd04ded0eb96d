from importlib.util import find_spec

import pytest

needs_nixl = pytest.mark.skipif(find_spec("nixl") is None, reason="NIXL has no wheel for this platform")
