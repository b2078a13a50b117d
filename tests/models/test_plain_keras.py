"""`keras.models.load_model` opens the .h5 files, and gives the outputs of the saved network."""

import subprocess
import sys

import keras
import numpy as np

from humscope.core.config import Architecture, AtaFrontEnd
from humscope.core.paths import get_bundled_directory
from humscope.kinds.gate import build_gate_network
from humscope.kinds.two_stage import build_network
from humscope.models.ata_mstf import build_ata_mstf
from humscope.models.squeezenet import build_squeezenet

LOADER = """
import sys, pathlib, keras, numpy as np
directory = pathlib.Path(sys.argv[1])
for path in pathlib.Path(sys.argv[2]).glob("*.h5"):
    keras.models.load_model(path)
for name in sys.argv[3:]:
    assert "humscope" not in sys.modules
    if name == "ata":
        import humscope.models.ata_layers
    inputs = list(np.load(directory / f"{name}.npz").values())
    outputs = keras.models.load_model(directory / f"{name}.h5")(inputs if len(inputs) > 1 else inputs[0])
    np.save(directory / f"{name}.npy", np.hstack(keras.tree.flatten(outputs)))
"""


def test_only_ata_mstf_needs_an_import_from_humscope(tmp_path):
    models = {"gate": build_gate_network(), "sequence": build_network("sequence", 2)}
    models |= {variant: build_squeezenet(variant, 3) for variant in ("cbam", "positions")}
    front_end = AtaFrontEnd(window=4000, n_fft=256, hop=128, n_mels=16)
    models["ata"] = build_ata_mstf(Architecture(width=8, shuffle_groups=2, band_stride=1), front_end, 3)
    rng, expected_outputs = np.random.default_rng(0), {}
    for name, model in models.items():
        inputs = [rng.standard_normal((2, *tensor.shape[1:]), np.float32) for tensor in model.inputs]
        expected_outputs[name] = np.hstack(keras.tree.flatten(model(inputs if len(inputs) > 1 else inputs[0])))
        np.savez(tmp_path / f"{name}.npz", *inputs)
        model.save(tmp_path / f"{name}.h5", include_optimizer=False)
    subprocess.run([sys.executable, "-c", LOADER, tmp_path, get_bundled_directory(), *models], check=True)
    for name, expected in expected_outputs.items():
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), expected, atol=1e-5)
