"""The entry point of `python -m humscope`."""

from humscope.cli.main import main

if __name__ == "__main__":
    main()
