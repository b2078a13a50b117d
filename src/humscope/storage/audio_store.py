"""The WAV files that belong to history entries: the audio around alarms, and the flagged audio of checks."""

import shutil
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import numpy as np

from humscope.core.filesystem import write_atomically
from humscope.preprocessing.writing import write_wav


class AudioStore:
    """A directory with one subdirectory per model, and at most one file per history entry."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def get_path(self, model_id: str, entry_id: int) -> Path:
        """Return the path of an entry's audio. The file may never have been written, or have been evicted."""
        return self._get_model_directory(model_id) / f"{entry_id}.wav"

    def write_samples(self, model_id: str, entry_id: int, samples: np.ndarray, rate: int) -> Path:
        """Atomically create or replace an entry's audio, and return its path.

        Args:
            samples: Shape (samples,). They are attenuated if their peak exceeds full scale.
            rate: The sample rate in Hz.

        Raises:
            StorageError: If the write fails. An existing file is then unchanged.
        """
        path = self.get_path(model_id, entry_id)
        with write_atomically(path, private=True) as temp_path:
            write_wav(temp_path, samples / max(1.0, np.abs(samples).max()), rate)
        return path

    def evict_oldest(self, budget_bytes: float) -> None:
        """Delete the oldest files until the rest fit `budget_bytes`. Temporary files of a killed process count too."""
        files = []
        for path in self.directory.glob("*/*.wav"):
            with suppress(FileNotFoundError):  # Another process may evict concurrently.
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        total_bytes = 0
        for _, size_bytes, path in sorted(files, reverse=True):
            total_bytes += size_bytes
            if total_bytes > budget_bytes:
                with suppress(OSError):
                    path.unlink()

    def delete_model_audio(self, model_id: str) -> None:
        """Delete every file of the model `model_id`."""
        shutil.rmtree(self._get_model_directory(model_id), ignore_errors=True)

    def _get_model_directory(self, model_id: str) -> Path:
        # An imported model's id is untrusted, and may contain path separators.
        return self.directory / f"model-{quote(model_id, safe='')}"
