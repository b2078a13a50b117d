"""Tell from a recording whether a machine is healthy, what is wrong, and when it cannot tell."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from humscope.api.research import evaluate, train
    from humscope.core.errors import HumscopeError
    from humscope.core.results import Finding, Result
    from humscope.kinds.base import Model, load
    from humscope.kinds.profile.model import learn
    from humscope.preprocessing.mel_images import load_spectrograms
    from humscope.training.auditing import audit_folder as audit

__all__ = [
    "Finding",
    "HumscopeError",
    "Model",
    "Result",
    "audit",
    "evaluate",
    "learn",
    "load",
    "load_spectrograms",
    "train",
]

# Imported on first access, so that the CLI starts without NumPy.
_LOCATIONS_BY_NAME = {
    "Finding": "core.results:Finding",
    "HumscopeError": "core.errors:HumscopeError",
    "Model": "kinds.base:Model",
    "Result": "core.results:Result",
    "audit": "training.auditing:audit_folder",
    "evaluate": "api.research:evaluate",
    "learn": "kinds.profile.model:learn",
    "load": "kinds.base:load",
    "load_spectrograms": "preprocessing.mel_images:load_spectrograms",
    "train": "api.research:train",
}


def __getattr__(name: str) -> Any:
    if name not in _LOCATIONS_BY_NAME:
        raise AttributeError(f"module 'humscope' has no attribute {name!r}")
    return resolve_name(f"humscope.{_LOCATIONS_BY_NAME[name]}")
