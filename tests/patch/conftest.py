import pytest

import te_compat
from harness import raw_te


@pytest.fixture(scope="module")
def te():
    """TransformerEngine's attention module, patched. Switching clears JAX's caches, so once."""
    with te_compat.patch():
        yield raw_te.module()


@pytest.fixture(autouse=True)
def _default_backend(monkeypatch):
    monkeypatch.delenv("NVTE_FUSED_ATTN", raising=False)
