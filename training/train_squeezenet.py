"""Train the SqueezeNet with self-attention on a directory per class, or a MIMII, ToyADMOS or DCASE layout."""

from humscope.training.script import run_training_script

if __name__ == "__main__":
    run_training_script("squeezenet")
