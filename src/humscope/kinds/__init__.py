"""The kinds of model. Each turns a recording into a `Result`."""
