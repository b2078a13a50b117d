"""Subprocesses for tests: external programs on loopback, and humscope under resource limits."""

import ctypes
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest

HUMSCOPE = (sys.executable, "-m", "humscope")
TIMEOUT_S = 90
#: .ci/run sets it after installing the external programs, so that a missing one fails instead of skipping.
REQUIRE_PROGRAMS_VARIABLE = "HUMSCOPE_REQUIRE_PROGRAMS"
MEMORY_LIMIT_BYTES = 1_000_000_000
_CPU_LIMIT_S = 60
_EXIT_TIMEOUT_S = 600
_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE = 24, 1


def require_program(name):
    """Return the path of an external program, or skip the test and name the program."""
    path = shutil.which(name, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if not path:
        (pytest.fail if os.environ.get(REQUIRE_PROGRAMS_VARIABLE) else pytest.skip)(f"needs the program {name}")
    return path


def get_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def wait_until(predicate, description="the condition"):
    """Poll `predicate`, and return its first truthy value."""
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"timed out after {TIMEOUT_S} s waiting for {description}"
        time.sleep(0.02)
    return value


@contextmanager
def start_process(*command, **options):
    """Yield a running process, and kill it on exit. `options` are those of `subprocess.Popen`."""
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
    with subprocess.Popen([str(argument) for argument in command], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def start_with_limits(
    *arguments, program=HUMSCOPE, memory_bytes=MEMORY_LIMIT_BYTES, max_file_bytes=resource.RLIM_INFINITY
):
    """Yield humscope as the leader of a process group, as in a terminal. `max_file_bytes` simulates a full disk."""

    def set_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
        resource.setrlimit(resource.RLIMIT_CPU, (_CPU_LIMIT_S, _CPU_LIMIT_S))
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A suite that runs in the background inherits SIG_IGN.
        if os.getuid() == 0:  # Root would otherwise write to read-only directories.
            ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE, 0, 0, 0)

    # Each BLAS thread reserves memory, and `max_file_bytes` would truncate a .pyc file.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with start_process(
        *program, *arguments, preexec_fn=set_limits, process_group=0, env=environment, **pipes
    ) as process:
        yield process


def wait_for_exit(process):
    """Return (exit code, standard output, standard error), after asserting that no traceback was printed."""
    output, errors = process.communicate(timeout=_EXIT_TIMEOUT_S)
    assert "Traceback" not in errors, errors
    return process.returncode, output, errors


def run_with_limits(*arguments, **options):
    with start_with_limits(*arguments, **options) as process:
        return wait_for_exit(process)


def read_files(directory):
    """Return the bytes of every file by path, except the empty lock files that stay beside models."""
    paths = (path for path in directory.rglob("*") if path.is_file() and not path.is_symlink())
    return {path: path.read_bytes() for path in paths if path.suffix != ".lock"}
