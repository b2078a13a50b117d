import keras
import numpy as np
import pytest

from humscope.models.squeezenet import build_squeezenet

TEXTURES = np.random.default_rng(0).standard_normal((2, 32, 32, 1)).astype(np.float32)


@pytest.mark.parametrize(
    ("variant", "expected_count"),
    [
        ("none", 73_632),
        ("self", 82_224),
        ("channel", 73_796),
        ("spatial", 73_730),
        ("cbam", 73_894),
        ("positions", 82_224),
    ],
)
def test_the_trainable_parameter_count_matches_the_paper(variant, expected_count):
    model = build_squeezenet(variant, 8)
    assert sum(int(np.prod(weight.shape)) for weight in model.trainable_weights) == expected_count
    assert model.output_shape == (None, 8)


@pytest.mark.filterwarnings("ignore:You are using a softmax over axis")
@pytest.mark.parametrize(("variant", "uses_queries"), [("self", False), ("positions", True)])
def test_only_attention_over_positions_uses_its_queries(variant, uses_queries):
    keras.utils.set_random_seed(0)
    model = build_squeezenet(variant, 8)
    baseline_logits = np.asarray(model(TEXTURES))
    query_kernel = model.get_layer("attention").query_dense.kernel
    query_kernel.assign(query_kernel * -30)
    assert np.allclose(model(TEXTURES), baseline_logits, atol=1e-5) != uses_queries
