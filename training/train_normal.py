"""Train the Stage-2 head that classifies the operating mode of a healthy machine."""

from humscope.training.script import run_head_script

if __name__ == "__main__":
    run_head_script("normal")
