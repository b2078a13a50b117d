"""Serves the web UI, like `humscope app`."""

import sys

from humscope.cli.main import main

if __name__ == "__main__":
    main(["app", *sys.argv[1:]])
