import json

import pytest


@pytest.fixture
def run_replay(run_cli, pump_directory):
    """Run `humscope watch` on a file with the pump profile, in this process, and return the events."""

    def replay_file(path, *options):
        status, output, errors = run_cli("watch", path, "--model", pump_directory, "--json", *options)
        assert status == 0, errors
        return [json.loads(line) for line in output.splitlines()]

    return replay_file
