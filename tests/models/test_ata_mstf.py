"""Compares each block of ATA-MSTF-Net with a reference implementation in NumPy."""

from functools import partial
from itertools import pairwise

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from humscope.core.config import Architecture, AtaFrontEnd
from humscope.core.filesystem import get_natural_sort_key
from humscope.kinds.ata_mstf.scoring import compute_negative_log_probability
from humscope.models import ata_layers, ata_mstf

TINY_FRONT_END = AtaFrontEnd(window=202, n_fft=64, hop=32, n_mels=4)


def run_block(block, inputs):
    """Return the output of `block` with random weights, and those weights by layer type, in order of creation."""
    symbolic_input = keras.Input(inputs.shape)
    model = keras.Model(symbolic_input, block(symbolic_input))
    rng, weights_by_type = np.random.default_rng(1), {}
    for layer in sorted(model.layers, key=lambda layer: get_natural_sort_key(layer.name)):
        if layer.weights:
            values = [
                rng.uniform(0.5 if "variance" in weight.name else -0.7, 0.7, weight.shape) for weight in layer.weights
            ]
            layer.set_weights(values)
            weights_by_type.setdefault(type(layer).__name__, []).append(values)
    return keras.tree.map_structure(lambda output: np.asarray(output)[0], model(inputs[np.newaxis])), weights_by_type


def generate_input(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def apply_norm(inputs, gamma, beta, mean, variance):
    return gamma * (inputs - mean) / np.sqrt(variance + 1e-5) + beta


def apply_conv1d(sequence, kernel, stride=1, dilation=1, padding=1):
    padded, span = np.pad(sequence, [(padding, padding), (0, 0)]), (len(kernel) - 1) * dilation + 1
    starts = range(0, len(padded) - span + 1, stride)
    return np.array([np.einsum("kc,kcf->f", padded[start : start + span : dilation], kernel) for start in starts])


def apply_depthwise(maps, kernel, bias=0.0, stride=(1, 1)):
    size, (height, width, _) = len(kernel), maps.shape
    padded = np.pad(maps, [(size // 2,) * 2] * 2 + [(0, 0)])
    terms = (
        padded[row : row + height, column : column + width] * kernel[row, column, :, 0]
        for row, column in np.ndindex(size, size)
    )
    return sum(terms)[:: stride[0], :: stride[1]] + bias


def apply_pointwise(maps, kernel, bias=0.0):
    return maps @ kernel[0, 0] + bias


def apply_attention(maps, depthwise_weights, pointwise_weights):
    texture = sum(apply_depthwise(maps, *weights) for weights in depthwise_weights)
    return maps + apply_pointwise(apply_pointwise(texture, *pointwise_weights[0]) * maps, *pointwise_weights[1])


def apply_adaptive_pool(sequence, length):
    edges = np.arange(length + 1) * len(sequence) / length
    return np.array([sequence[int(start) : int(np.ceil(end))].max(axis=0) for start, end in pairwise(edges)])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


def test_time_attention_gates_frames_by_their_mean_and_maximum():
    log_mel = generate_input(5, 7)
    output, weights = run_block(ata_layers.TimeAttention(), log_mel)
    kernel, bias = weights["TimeAttention"][0]
    gates = expit(kernel[0] * log_mel.mean(axis=1) + kernel[1] * log_mel.max(axis=1) + bias)
    assert_close(output, log_mel * gates[:, None])


def test_spectral_detail_subtracts_the_local_mean():
    log_mel = generate_input(5, 12)
    local_means = [log_mel[:, max(band - 4, 0) : band + 5].mean() for band in range(12)]
    assert_close(run_block(ata_layers.SpectralDetail(), log_mel)[0], log_mel - local_means)


def test_channel_shuffle_interleaves_the_groups():
    maps = np.arange(12.0).reshape(1, 1, 2, 6)
    assert np.asarray(ata_layers.ChannelShuffle(2)(maps))[0, 0].tolist() == [[0, 3, 1, 4, 2, 5], [6, 9, 7, 10, 8, 11]]


@given(st.integers(1, 20), st.integers(0, 100))
def test_adaptive_pooling_matches_the_reference(length, extra_steps):
    sequence = generate_input(length + extra_steps, 2)
    output = np.asarray(ata_layers.AdaptiveMaxPool(length)(sequence[np.newaxis]))[0]
    assert_close(output, apply_adaptive_pool(sequence, length))


def test_ata_attention_matches_the_reference():
    maps = generate_input(6, 7, 3)
    output, weights = run_block(ata_layers.apply_ata_attention, maps)
    assert [len(kernel) for kernel, _ in weights["DepthwiseConv2D"]] == [5, 3]
    assert_close(output, apply_attention(maps, weights["DepthwiseConv2D"], weights["Conv2D"]))


@pytest.mark.parametrize("use_ata", [True, False])
@pytest.mark.parametrize("stride", [(1, 1), (2, 2), (1, 2)])
def test_the_bottleneck_matches_the_reference(stride, use_ata):
    inputs = generate_input(6, 7, 4)
    block = partial(ata_layers.apply_bottleneck, expansion=2, channels=4, stride=stride, shuffle_groups=2)
    output, weights = run_block(partial(block, use_ata=use_ata), inputs)
    pointwise, norms, slopes = weights["Conv2D"], weights["BatchNormalization"], weights["PReLU"]
    # Only the attention's depthwise convolutions have a bias.
    spatial = [layer_weights for layer_weights in weights["DepthwiseConv2D"] if len(layer_weights) == 1]
    attention = [layer_weights for layer_weights in weights["DepthwiseConv2D"] if len(layer_weights) == 2]
    assert [len(kernel) for (kernel,) in spatial] == ([3, 1] if use_ata else [3])

    def apply_norm_and_prelu(maps, index):
        maps = apply_norm(maps, *norms[index])
        return np.where(maps > 0, maps, slopes[index][0] * maps)

    maps = apply_norm_and_prelu(apply_pointwise(inputs, *pointwise[0]), 0)
    maps = apply_attention(maps, attention, pointwise[1:3]) if use_ata and stride == (1, 1) else maps
    maps = apply_norm_and_prelu(sum(apply_depthwise(maps, kernel, stride=stride) for (kernel,) in spatial), 1)
    maps = apply_attention(maps, attention, pointwise[1:3]) if use_ata and stride != (1, 1) else maps
    maps = apply_norm(apply_pointwise(maps, *pointwise[-1]), *norms[2]) + (inputs if stride == (1, 1) else 0)
    assert_close(output, maps[..., [0, 2, 1, 3]] if use_ata else maps)


def test_t_lstm_gram_matches_the_reference():
    waveform = generate_input(TINY_FRONT_END.window, 1)
    outputs, weights = run_block(partial(ata_mstf.apply_t_gram, front_end=TINY_FRONT_END, use_lstm=True), waveform)
    (framing_kernel,), *kernels = weights["Conv1D"]
    framed = convolved = recurrent = apply_conv1d(waveform, framing_kernel.reshape(64, 1, 4), stride=32, padding=32)
    for (kernel,), (gamma, beta) in zip(kernels, weights["LayerNormalization"], strict=True):
        normalized = apply_norm(convolved, gamma[:, None], beta[:, None], convolved.mean(axis=0), convolved.var(axis=0))
        convolved = apply_conv1d(np.maximum(normalized, 0.2 * normalized), kernel)
    for kernel, recurrent_kernel, bias in weights["LSTM"]:
        hidden, cell, states = np.zeros(4), np.zeros(4), []
        for frame in recurrent:
            activations = frame @ kernel + hidden @ recurrent_kernel + bias
            input_gate, forget_gate, candidate, output_gate = np.split(activations, 4)
            cell = expit(forget_gate) * cell + expit(input_gate) * np.tanh(candidate)
            hidden = expit(output_gate) * np.tanh(cell)
            states.append(hidden)
        recurrent = np.array(states)
    assert_close(outputs, [framed, convolved, recurrent])


def test_tf_gram_matches_the_reference():
    waveform = generate_input(403, 1)
    output, weights = run_block(partial(ata_mstf.apply_tf_gram, front_end=TINY_FRONT_END, widths=(3, 5)), waveform)
    layer_weights = zip(weights["Conv1D"], weights["BatchNormalization"], strict=True)

    def apply_next_layer(sequence, stride=1, dilation=1, padding=1):
        (kernel,), norm_weights = next(layer_weights)
        return np.maximum(apply_norm(apply_conv1d(sequence, kernel, stride, dilation, padding), *norm_weights), 0)

    sequence = apply_next_layer(waveform, stride=5, padding=5)
    for step_count, length in ((80, 20), (20, 14), (14, 7)):
        sequence = apply_next_layer(apply_next_layer(sequence), dilation=2, padding=2)
        sequence = apply_adaptive_pool(sequence[:step_count], length)
    assert output.any()
    assert_close(output, sequence)


def test_class_cosines_normalize_the_embedding_and_the_centers():
    embedding = generate_input(5)
    (normalized, cosines), weights = run_block(ata_layers.ClassCosines(3), embedding)
    (centers,) = weights["ClassCosines"][0]
    assert_close(normalized, embedding / np.linalg.norm(embedding))
    assert_close(cosines, normalized @ centers / np.linalg.norm(centers, axis=0))


@given(st.lists(st.floats(-0.999, 0.999), min_size=3, max_size=3), st.integers(0, 2), st.floats(0, 1))
def test_the_loss_and_the_score_apply_the_margin_to_the_primary_class(cosines, secondary_class, weight):
    angle = np.arccos(cosines[0]) + 0.7
    logits = 30 * np.array([np.cos(angle) if angle < np.pi else cosines[0] - 0.7 * np.sin(0.7), *cosines[1:]])
    class_losses = np.log(np.exp(logits).sum()) - logits
    loss = ata_layers.NoisyArcMix(scale=30, margin=0.7)(np.array([[0, secondary_class, weight]]), np.array([cosines]))
    assert_close(float(loss), weight * class_losses[0] + (1 - weight) * class_losses[secondary_class])
    assert_close(compute_negative_log_probability(np.array([cosines]), 0, Architecture()), class_losses[0])


def test_scores_near_zero_stay_ordered():
    higher, lower = (
        compute_negative_log_probability(np.float32([[cosine, -0.9]]), 0, Architecture()) for cosine in (0.99, 0.999)
    )
    assert 0 < lower < higher < 1e-15


@pytest.mark.parametrize(
    ("ablation", "expected_count"), [("a", 1_355_286), ("b", 1_751_190), ("c", 1_751_769), ("d", 4_107_609)]
)
def test_each_ablation_has_the_expected_parameter_count_for_41_machines(ablation, expected_count):
    network = ata_mstf.build_ata_mstf(Architecture(ablation), AtaFrontEnd(), 41)
    assert sum(np.prod(weight.shape) for weight in network.trainable_weights) == expected_count
