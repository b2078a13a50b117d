"""Train ATA-MSTF-Net on the healthy clips of several machines."""

from humscope.training.script import run_training_script

if __name__ == "__main__":
    run_training_script("ata-mstf")
