"""Application-level operations that the web UI, the CLI and scripts share."""
