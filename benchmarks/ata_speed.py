"""Measure ATA-MSTF-Net's training speed by preset, and its inference time in LiteRT and Keras, on white noise."""

import tempfile
from dataclasses import replace

import numpy as np
import typer
from common import measure_best_time_s, print_markdown_table

from humscope.core.config import ATA_SEGMENT_SAMPLES
from humscope.kinds.network import LiteRunner
from humscope.models.ata_mstf import build_ata_mstf
from humscope.models.litert import convert_to_litert
from humscope.training.ata_batches import BatchLoader, SegmentStore
from humscope.training.ata_fitting import build_training_model, use_all_devices
from humscope.training.config import PRESETS, AtaTrainingConfig

#: The number of machines in DCASE 2020, which the paper trains on.
MACHINE_COUNT = 41


def measure_preset(config: AtaTrainingConfig, store: SegmentStore) -> tuple[float, list[str]]:
    """Return the training throughput in 10 s clips per second, and the cells of the preset's table row."""
    windows_per_clip = ATA_SEGMENT_SAMPLES // config.front_end.window
    inputs, targets = next(BatchLoader(store, config).iterate_batches(range(1)))
    with use_all_devices():
        network = build_ata_mstf(config.architecture, config.front_end, MACHINE_COUNT)
        model = build_training_model(network, config)
        step_s = measure_best_time_s(lambda: model.train_on_batch(inputs, targets))
    float_network = build_ata_mstf(config.architecture, config.front_end, MACHINE_COUNT)
    float_network.set_weights(network.get_weights())
    flatbuffer, clip_inputs = convert_to_litert(float_network), [values[:windows_per_clip] for values in inputs]
    runner = LiteRunner(flatbuffer)
    output_pairs = zip(runner(*clip_inputs), float_network.predict(clip_inputs, verbose=0), strict=True)
    max_difference = max(abs(actual - expected).max() for actual, expected in output_pairs)
    clips_per_s = config.batch_size / windows_per_clip / step_s
    return clips_per_s, [
        f"{sum(int(np.prod(weight.shape)) for weight in network.trainable_weights):,}",
        f"{clips_per_s:.1f}",
        f"{1000 * measure_best_time_s(lambda: runner(*clip_inputs)):.0f}",
        f"{1000 * measure_best_time_s(lambda: float_network.predict(clip_inputs, verbose=0)):.0f}",
        f"{max_difference:.0e}",
        "no" if b"Flex" in flatbuffer else "yes",
    ]


def main(paper_batch: int = 4) -> None:
    """On a GPU, pass the paper's batch size: --paper-batch 64."""
    with tempfile.TemporaryFile() as file:
        store = SegmentStore(file)
        for label in range(MACHINE_COUNT):
            noise = 0.01 * np.random.default_rng(label).standard_normal(ATA_SEGMENT_SAMPLES, np.float32)
            store.add_segment(noise, label)
        paper_speed, paper_cells = measure_preset(replace(PRESETS["paper"], batch_size=paper_batch), store)
        small_speed, small_cells = measure_preset(PRESETS["small"], store)
    header = ["Preset", "Parameters", "Training, clips/s", "LiteRT, ms/clip", "Keras, ms/clip", "Difference"]
    print_markdown_table([*header, "Builtin only"], [["paper", *paper_cells], ["small", *small_cells]])
    print(f"small trains {small_speed / paper_speed:.1f} times as fast.")


if __name__ == "__main__":
    typer.run(main)
