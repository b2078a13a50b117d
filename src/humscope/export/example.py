"""Runs the exported networks in this directory.

python example.py             verifies each file on this device; needs only numpy and ai-edge-litert
python example.py FILE...     checks recordings, in int8 where there is such a file; needs humscope without extras
"""

import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

EXPORT_DIRECTORY = Path(__file__).resolve().parent
# Relative to the largest expected output. Processors differ in how they round int8 arithmetic.
FLOAT_TOLERANCE, INT8_TOLERANCE = 1e-4, 0.05


def verify_file(path: Path) -> bool:
    """Print and return whether a .tflite file reproduces its outputs in expected.npz."""
    test_vectors, network_name = np.load(EXPORT_DIRECTORY / "expected.npz"), path.name.split(".")[0]
    interpreter = Interpreter(model_content=path.read_bytes())
    interpreter.allocate_tensors()
    for index, tensor in enumerate(interpreter.get_input_details()):
        interpreter.set_tensor(tensor["index"], test_vectors[f"{network_name}.input{index}"])
    interpreter.invoke()
    tolerance = INT8_TOLERANCE if ".int8." in path.name else FLOAT_TOLERANCE
    is_correct = True
    for index, tensor in enumerate(interpreter.get_output_details()):
        actual, expected = interpreter.get_tensor(tensor["index"]), test_vectors[f"{path.name}.output{index}"]
        is_correct &= bool(np.abs(actual - expected).max() <= tolerance * np.abs(expected).max())
    print(path.name, "ok" if is_correct else "WRONG")
    return is_correct


def check_recordings(paths: list[str]) -> None:
    """Print the verdict on each recording."""
    import humscope
    from humscope.kinds.network import LiteRunner

    model = humscope.load(EXPORT_DIRECTORY)
    for name, network in model.networks.items():
        if (int8_path := EXPORT_DIRECTORY / f"{name}.int8.tflite").exists():
            network.run = LiteRunner(int8_path.read_bytes())
    for path in paths:
        result = model.check(path)
        print(f"{path}: {result.verdict}. {result.reason}")


if __name__ == "__main__":
    if sys.argv[1:]:
        check_recordings(sys.argv[1:])
    else:
        outcomes = [verify_file(path) for path in sorted(EXPORT_DIRECTORY.glob("*.tflite"))]
        sys.exit(0 if all(outcomes) else 1)
