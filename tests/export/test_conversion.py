"""The acceptance rule for int8 files, on a model whose verdict is the sign of one network's output."""

from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest

from humscope.core.results import Result
from humscope.export.conversion import ParityCheck, quantize_networks
from humscope.kinds.base import Model
from humscope.storage.model_store import create_meta


class SignModel(Model):
    """Treats the path "3" as a clip whose network input is `values[3]`."""

    def __init__(self, values, *, uses_network=True, verdicts=("normal", "abnormal")):
        super().__init__(None, create_meta("sign"))
        self.networks = {"sign": SimpleNamespace(run=None)}
        self.values, self.uses_network, self.verdicts = values, uses_network, verdicts

    def check(self, source):
        inputs = np.full((1, 4), self.values[int(source.name)], np.float32)
        score = float((self.networks["sign"].run(inputs)[0] if self.uses_network else inputs)[0, 0])
        return Result(verdict=self.verdicts[score > 0], reason="", score=score)

    def score_recording(self, recording, options):
        raise NotImplementedError

    def stream_embeddings(self, recording):
        raise NotImplementedError


@pytest.fixture(scope="module")
def network():
    """Outputs its first input. With int8 activations calibrated for -100 to 100, a small input rounds to 0."""
    inputs = keras.Input((4,))
    identity = keras.layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Identity())
    return keras.Model(inputs, identity(inputs))


def list_candidates(network, model):
    """Return (precision, changed results, is refused) of each int8 candidate."""
    exact_runners = {"sign": lambda inputs: [inputs[:, :1]]}
    parity_check = ParityCheck(model, [Path(str(index)) for index in range(len(model.values))], exact_runners)
    calibration_inputs = {"sign": [np.full((2, 4), [[-100], [100]], np.float32)]}
    return [
        (candidate.precision, candidate.agreement.changed_count, bool(candidate.refusal))
        for candidate in quantize_networks({"sign": network}, calibration_inputs, parity_check, exact_runners)
    ]


def test_one_changed_result_in_100_is_accepted(network):
    assert list_candidates(network, SignModel([0.1] + [50] * 99)) == [("int8", 1, False)]


def test_two_changed_results_in_100_fall_back_to_int8_weights(network):
    candidates = list_candidates(network, SignModel([0.1] * 2 + [50] * 98))
    assert candidates == [("int8", 2, True), ("int8 weights", 0, False)]


@pytest.mark.parametrize(
    "model",
    [
        SignModel([50] * 19),
        SignModel([50] * 100, uses_network=False),
        SignModel([50] * 100, verdicts=("cannot_judge",) * 2),
    ],
    ids=["too few clips", "network not run", "no verdicts"],
)
def test_a_network_that_the_clips_cannot_verify_is_not_quantized(network, model):
    assert list_candidates(network, model) == []
