import jax
import jax.numpy as jnp
import numpy as np
from packed_model import attention

from te_compat import testing


def test_a_packed_document_is_attended_as_if_it_were_alone():
    arrays = np.random.default_rng(0).normal(size=(3, 1, 16, 2, 64)).astype(jnp.bfloat16)
    ids = np.array([[1] * 5 + [2] * 8 + [0] * 3])

    with testing.kernel_calls() as calls:
        packed = jax.jit(attention)(*arrays, ids)

    alone = jax.nn.dot_product_attention(*np.float32(arrays[:, :, 5:13]), is_causal=True)
    np.testing.assert_allclose(np.float32(packed[:, 5:13]), alone, atol=0.02)
    assert [call.packed for call in calls] == [True]
