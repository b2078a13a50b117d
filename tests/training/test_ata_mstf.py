import io
import logging
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from humscope.core.config import ATA_SAMPLE_RATE, ATA_SEGMENT_SAMPLES, AtaFrontEnd
from humscope.models.ata_layers import ClassCosines, TimeAttention, apply_batch_norm
from humscope.training import ata_fitting
from humscope.training.ata_batches import BatchLoader, SegmentStore, mix_batch
from humscope.training.config import AtaSettings, AtaTrainingConfig
from humscope.training.record import TrainingRecord

CONFIG = AtaTrainingConfig(
    AtaFrontEnd(window=5 * ATA_SAMPLE_RATE, n_mels=8), epochs=3, batch_size=4, learning_rate=0.01
)


def generate_noise(shape, seed=0):
    return 0.01 * np.random.default_rng(seed).standard_normal(shape, np.float32)


def build_store(file, segment_count):
    store = SegmentStore(file)
    for index in range(segment_count):
        store.add_segment(generate_noise(ATA_SEGMENT_SAMPLES, index % 4) * (1 + index % 2), index % 2)
    return store


def build_stub_network():
    """Return a network that is quick to trace, with every kind of state that the real one has."""
    keras.utils.set_random_seed(0)
    waveform, mel = keras.Input((CONFIG.front_end.window,)), keras.Input((CONFIG.front_end.frames, 8))
    features = keras.layers.Dropout(0.3)(
        apply_batch_norm(keras.ops.mean(TimeAttention()(mel), axis=1) + waveform[:, :8])
    )
    return keras.Model([waveform, mel], ClassCosines(2, dtype="float32")(features))


def fit_stub_network(network, loader, checkpoint_path):
    record = TrainingRecord()
    ata_fitting.fit_network(network, loader, checkpoint_path, loader.build_plain_batch(), record)
    return record


@pytest.mark.parametrize(("memory_gb", "expected"), [(0.0001, 2), (0.005, 16), (10, 64)])
def test_batch_is_halved_until_it_fits_in_memory(monkeypatch, memory_gb, expected):
    monkeypatch.setattr(ata_fitting.psutil, "virtual_memory", lambda: SimpleNamespace(total=memory_gb * 1e9))
    network = keras.Sequential([keras.Input((10,)), keras.layers.Dense(20_000)])
    assert ata_fitting.limit_batch_size(network, 64) == expected


def test_default_hyperparameters_are_those_of_the_paper():
    config = AtaSettings().build_config()
    assert (config.epochs, config.batch_size, config.architecture.shuffle_groups) == (300, 64, 8)
    assert list(map(config.compute_learning_rate, (0, 150, 300))) == pytest.approx([1e-4, 5.5e-5, 1e-5])


@given(st.integers(0, 1000))
def test_mixing_uses_one_weight_and_mixes_log_mels_in_db(seed):
    inputs = generate_noise((6, 5)), generate_noise((6, 3, 2), 1)
    mixed_inputs, targets = mix_batch(*inputs, np.arange(6), np.random.default_rng(seed))
    partners, weight = targets[:, 1].astype(int), targets[0, 2]
    assert targets[:, 0].tolist() == sorted(partners) == list(range(6))
    assert (targets[:, 2] == weight).all()
    for mixed, values in zip(mixed_inputs, inputs, strict=True):
        np.testing.assert_allclose(mixed, weight * values + (1 - weight) * values[partners], atol=1e-7)


def test_store_memory_does_not_grow_with_the_segment_count(tmp_path):
    def measure_peak_bytes(segment_count):
        tracemalloc.start()
        with (tmp_path / "store").open("w+b") as file:
            store = build_store(file, segment_count)
            store.read_random_window(segment_count - 1, ATA_SAMPLE_RATE, np.random.default_rng(0))
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(100) < 1.1 * measure_peak_bytes(2)


def test_store_preserves_the_precision_of_a_quiet_segment():
    store, samples = SegmentStore(io.BytesIO()), generate_noise(ATA_SEGMENT_SAMPLES) / 50
    store.add_segment(samples, 0)
    restored = store.read_random_window(0, ATA_SEGMENT_SAMPLES, np.random.default_rng(0))
    assert (restored - samples).std() < 1e-4 * samples.std()


def test_resumed_run_equals_an_uninterrupted_run(tmp_path, monkeypatch, caplog):
    loader = BatchLoader(build_store(io.BytesIO(), 4), CONFIG)
    monkeypatch.setattr(ata_fitting, "_MEASUREMENT_S", 0)
    caplog.set_level(logging.INFO)
    uninterrupted = build_stub_network()
    fit_stub_network(uninterrupted, loader, tmp_path / "uninterrupted.npz")
    assert caplog.text.index("Expected time") < caplog.text.index("epoch 1 of 3")

    log_epoch = ata_fitting.EpochLogger.on_epoch_end

    def interrupt_second_epoch(self, epoch, logs=None):
        if epoch == 1:
            raise KeyboardInterrupt
        log_epoch(self, epoch, logs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ata_fitting.EpochLogger, "on_epoch_end", interrupt_second_epoch)
        fit_stub_network(build_stub_network(), loader, tmp_path / "interrupted.npz")
    resumed = build_stub_network()
    record = fit_stub_network(resumed, loader, tmp_path / "interrupted.npz")
    assert [row["epoch"] for row in record.rows if row["val_accuracy"]] == ["1", "2", "3"]
    assert "Resuming after epoch 1 of 3" in caplog.text
    weights = [network.get_weights() for network in (resumed, uninterrupted, build_stub_network())]
    for actual, expected, initial in zip(*weights, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)
        assert not np.array_equal(actual, initial)


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), "float16"), ((9, 0), "bfloat16")])
def test_gpu_selects_mixed_precision(tmp_path, monkeypatch, capability, dtype):
    """The GPU is mocked, and the arithmetic runs on the CPU."""
    gpu = object()
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind=None: [gpu] if kind == "GPU" else [])
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda _: {"compute_capability": capability})
    with ata_fitting.use_all_devices():
        network = build_stub_network()
        loader = BatchLoader(build_store(io.BytesIO(), 4), replace(CONFIG, epochs=1))
        fit_stub_network(network, loader, tmp_path / "checkpoint.npz")
    assert dtype in {layer.compute_dtype for layer in network.layers}
    assert network.outputs[1].dtype == "float32"
    assert keras.config.dtype_policy().name == "float32"
