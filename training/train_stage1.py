"""Train the Stage-1 head, which classifies normal or abnormal, and the gate."""

from humscope.training.script import run_head_script

if __name__ == "__main__":
    run_head_script("stage1")
