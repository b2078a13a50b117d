"""Converts a model's networks to LiteRT, and measures each file's size, latency and agreement with Keras."""

import math
import timeit
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import keras
import numpy as np

from humscope.core.console import suppress_native_log, track_progress
from humscope.core.errors import AudioError
from humscope.core.formatting import format_count
from humscope.core.results import Result
from humscope.export.records import ConversionReport, FileReport, Precision, TensorShapes
from humscope.kinds.base import Model, NetworkInputs
from humscope.kinds.network import LiteRunner, Runner
from humscope.models.litert import convert_to_litert, has_loop
from humscope.preprocessing.audio import Recording

# Every fifth clip, up to 40 clips of 4 windows each, calibrates the int8 ranges. Empirical.
_CALIBRATION_STRIDE, _MAX_CALIBRATION_CLIPS, _WINDOWS_PER_CLIP = 5, 40, 4
#: The acceptance limit: an int8 file may change the verdict or the label of this fraction of the clips.
_MAX_CHANGED_FRACTION = 0.01
#: With fewer verdicts, a file that changes one result in 20 could pass. The network then gets no int8 file.
_MIN_VERDICT_COUNT = 20
#: The latency is the minimum of this many calls, which discards warm-up and scheduling delays.
_TIMED_CALL_COUNT = 7


@dataclass(frozen=True)
class Agreement:
    """The number of clips that ran one network, and of those whose verdict or label differs from the reference."""

    clip_count: int
    changed_count: int


class ParityCheck:
    """Compares the results of candidate runners with those of reference runners.

    Args:
        model: Its runners are replaced during each pass over the clips, so no other thread may use it.
        paths: The verification clips. The constructor checks each one to get its reference result.
        reference_runners: A runner for each of `model.networks`.

    Attributes:
        read_errors: The error message of each clip that could not be read.
    """

    def __init__(self, model: Model, paths: Sequence[Path], reference_runners: Mapping[str, Runner]) -> None:
        self._model = model
        self._expected_results: dict[Path, Result] = {}
        self._paths_by_network: dict[str, set[Path]] = {name: set() for name in model.networks}
        self.read_errors: list[str] = []
        used_networks: set[str] = set()

        def run_reference(name: str, *inputs: np.ndarray) -> list[np.ndarray]:
            used_networks.add(name)
            return reference_runners[name](*inputs)

        with model.use_runners({name: partial(run_reference, name) for name in model.networks}):
            for path in track_progress(paths, "Checking with Keras", len(paths)):
                used_networks.clear()
                try:
                    result = model.check(path)
                except AudioError as error:
                    self.read_errors.append(str(error))
                    continue
                if result.score is not None:  # A clip without a score, such as silence, depends on no network.
                    self._expected_results[path] = result
                    for name in used_networks:
                        self._paths_by_network[name].add(path)

    def count_verdicts(self, network_name: str) -> int:
        """Return how many clips ran the network and were normal or abnormal. Only those can verify it."""
        paths = self._paths_by_network[network_name]
        return sum(self._expected_results[path].verdict != "cannot_judge" for path in paths)

    def measure_agreement(self, runners: Mapping[str, Runner], description: str) -> dict[str, Agreement]:
        """Check every clip with all of `runners` in use together, and return the agreement of each network.

        Args:
            runners: The candidate runners, by network name.
            description: The label of the progress bar.
        """
        changed_paths = set()
        expected_results = self._expected_results.items()
        with self._model.use_runners(runners):
            for path, expected in track_progress(expected_results, description, len(expected_results)):
                result = self._model.check(path)
                if (result.verdict, result.label) != (expected.verdict, expected.label):
                    changed_paths.add(path)
        return {
            name: Agreement(len(paths), len(paths & changed_paths)) for name, paths in self._paths_by_network.items()
        }


@dataclass(frozen=True)
class LiteRtCandidate:
    """A converted network. It is written unless it has a `refusal`, which states why not."""

    network_name: str
    precision: Precision
    flatbuffer: bytes
    agreement: Agreement
    refusal: str | None = None

    @property
    def file_name(self) -> str:
        return f"{self.network_name}.tflite" if self.precision == "float32" else f"{self.network_name}.int8.tflite"


@dataclass(frozen=True)
class Conversion:
    """The LiteRT files of a model.

    Attributes:
        flatbuffers: The accepted files, by file name.
        shapes: By network name.
        test_vectors: The arrays of expected.npz: one window of input for each network, and each file's outputs for it.
    """

    flatbuffers: dict[str, bytes]
    shapes: dict[str, TensorShapes]
    test_vectors: dict[str, np.ndarray]
    report: ConversionReport


def convert_model(model: Model, paths: Sequence[Path], simulated_recording: Recording) -> Conversion:
    """Convert each of `model.networks` to float32, and to int8 where `paths` can verify the result.

    Args:
        paths: Clips of the machine, possibly none. Some calibrate the int8 ranges, and only the others verify them.
        simulated_recording: Provides the test vectors, and the inputs to measure on if no calibration clip has any.
    """
    calibration_paths = paths[:: max(_CALIBRATION_STRIDE, math.ceil(len(paths) / _MAX_CALIBRATION_CLIPS))]
    simulated_inputs = _compute_inputs(model, simulated_recording)
    clip_inputs, read_errors = _read_inputs(model, calibration_paths)
    inputs = clip_inputs or simulated_inputs
    with suppress_native_log():
        networks = {name: network.to_keras() for name, network in model.networks.items()}
        float_flatbuffers = {name: convert_to_litert(network) for name, network in networks.items()}
    keras_runners = {name: partial(_run_keras, network) for name, network in networks.items()}
    float_runners = {name: LiteRunner(flatbuffer) for name, flatbuffer in float_flatbuffers.items()}
    parity_check = ParityCheck(model, [path for path in paths if path not in calibration_paths], keras_runners)
    agreements = parity_check.measure_agreement(float_runners, "Checking with LiteRT")
    candidates = [LiteRtCandidate(name, "float32", float_flatbuffers[name], agreements[name]) for name in networks]
    candidates += quantize_networks(networks, inputs, parity_check, float_runners)
    candidates.sort(key=lambda candidate: list(networks).index(candidate.network_name))

    keras_outputs = {name: runner(*inputs[name]) for name, runner in keras_runners.items()}
    report: ConversionReport = {
        "clips": len(paths),
        "difference_on": "your clips" if clip_inputs else "simulated sound",
        "files": [
            _measure_candidate(candidate, inputs[candidate.network_name], keras_outputs[candidate.network_name])
            for candidate in candidates
        ],
        "unverified": {
            name: f"it helped to call {format_count(count, 'clip')} normal or abnormal, and needs {_MIN_VERDICT_COUNT}"
            for name in networks
            if (count := parity_check.count_verdicts(name)) < _MIN_VERDICT_COUNT
        },
        "unreadable": read_errors + parity_check.read_errors,
    }
    accepted_candidates = [candidate for candidate in candidates if not candidate.refusal]
    return Conversion(
        flatbuffers={candidate.file_name: candidate.flatbuffer for candidate in accepted_candidates},
        shapes={name: _get_shapes(network) for name, network in networks.items()},
        test_vectors=_compute_test_vectors(accepted_candidates, simulated_inputs),
        report=report,
    )


def quantize_networks(
    networks: Mapping[str, keras.Model],
    calibration_inputs: NetworkInputs,
    parity_check: ParityCheck,
    float_runners: Mapping[str, Runner],
) -> list[LiteRtCandidate]:
    """Try full int8 quantization of each network and, if that is refused, quantization of the weights only.

    Each candidate runs together with those accepted before it, so that small errors cannot accumulate undetected.

    Args:
        calibration_inputs: The batches that set the ranges of the activations.
        parity_check: Verifies the candidates. A network with too few verdicts in it is skipped.
        float_runners: The runners of the networks that are not quantized.

    Returns:
        Every candidate that was tried, including the refused ones.
    """
    accepted_runners: dict[str, Runner] = {}
    candidates = []
    for name, network in networks.items():
        if parity_check.count_verdicts(name) < _MIN_VERDICT_COUNT:
            continue
        # TensorFlow cannot calibrate the activations inside a loop.
        precisions: list[Precision] = ["int8 weights"] if has_loop(network) else ["int8", "int8 weights"]
        for precision in precisions:
            examples = calibration_inputs[name] if precision == "int8" else None
            with suppress_native_log():
                flatbuffer = convert_to_litert(network, int8=True, examples=examples)
            int8_runners: dict[str, Runner] = {name: LiteRunner(flatbuffer), **accepted_runners}
            description = f"Checking {name} in {precision}"
            agreements = parity_check.measure_agreement({**float_runners, **int8_runners}, description)
            worst_agreement = max(
                (agreements[int8_name] for int8_name in int8_runners),
                key=lambda agreement: agreement.changed_count / agreement.clip_count,
            )
            if worst_agreement.changed_count <= _MAX_CHANGED_FRACTION * worst_agreement.clip_count:
                candidates.append(LiteRtCandidate(name, precision, flatbuffer, agreements[name]))
                accepted_runners[name] = int8_runners[name]
                break
            refusal = f"changes over {_MAX_CHANGED_FRACTION:.0%} of the answers"
            candidates.append(LiteRtCandidate(name, precision, flatbuffer, worst_agreement, refusal))
    return candidates


def _compute_inputs(model: Model, recording: Recording) -> NetworkInputs:
    return {
        name: [np.asarray(batch[:_WINDOWS_PER_CLIP], np.float32) for batch in batches]
        for name, batches in model.get_network_inputs(recording).items()
    }


def _read_inputs(model: Model, paths: Sequence[Path]) -> tuple[NetworkInputs, list[str]]:
    """Return the concatenated inputs of `paths`, and the error message of each one that cannot be read."""
    inputs_by_clip, read_errors = [], []
    for path in paths:
        try:
            if inputs := _compute_inputs(model, model.open(path)):
                inputs_by_clip.append(inputs)
        except AudioError as error:
            read_errors.append(str(error))
    names = model.networks if inputs_by_clip else ()
    return {name: _concatenate_batches([inputs[name] for inputs in inputs_by_clip]) for name in names}, read_errors


def _concatenate_batches(batches: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """Join batches that each have one array per tensor into one such batch."""
    return [np.concatenate(arrays) for arrays in zip(*batches, strict=True)]


def _run_keras(network: keras.Model, *inputs: np.ndarray) -> list[np.ndarray]:
    """Predict one example at a time, because Keras traces the graph again for each new batch size."""
    outputs = []
    for example in zip(*inputs, strict=True):
        batch = [np.asarray(value, np.float32)[np.newaxis] for value in example]
        outputs.append(keras.tree.flatten(network.predict_on_batch(batch if len(batch) > 1 else batch[0])))
    return _concatenate_batches(outputs)


def _measure_candidate(
    candidate: LiteRtCandidate, inputs: list[np.ndarray], expected_outputs: list[np.ndarray]
) -> FileReport:
    runner = LiteRunner(candidate.flatbuffer)
    output_pairs = zip(runner(*inputs), expected_outputs, strict=True)
    largest_difference = max(float(np.abs(actual - expected).max()) for actual, expected in output_pairs)
    first_window = [batch[:1] for batch in inputs]
    latency_s = min(timeit.repeat(partial(runner, *first_window), number=1, repeat=_TIMED_CALL_COUNT))
    return {
        "file": candidate.file_name,
        "precision": candidate.precision,
        "bytes": len(candidate.flatbuffer),
        "ms_a_window": round(1000 * latency_s, 4),
        "largest_difference": largest_difference,
        "clips": candidate.agreement.clip_count,
        "changed": candidate.agreement.changed_count,
        "refusal": candidate.refusal,
    }


def _get_shapes(network: keras.Model) -> TensorShapes:
    return {
        "inputs": [[1, *tensor.shape[1:]] for tensor in network.inputs],
        "outputs": [[1, *tensor.shape[1:]] for tensor in network.outputs],
    }


def _compute_test_vectors(candidates: Sequence[LiteRtCandidate], inputs: NetworkInputs) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for candidate in candidates:
        first_window = [batch[:1] for batch in inputs[candidate.network_name]]
        outputs = LiteRunner(candidate.flatbuffer)(*first_window)
        arrays |= {f"{candidate.network_name}.input{index}": array for index, array in enumerate(first_window)}
        arrays |= {f"{candidate.file_name}.output{index}": array for index, array in enumerate(outputs)}
    return arrays
