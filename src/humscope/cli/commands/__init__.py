"""The subcommands. Each imports the library only when it runs, so that --help does not import NumPy."""
