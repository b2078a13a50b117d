"""Groups for clips that share audio or a recording session, so that a split keeps them together."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from humscope.core.clip import Clip

type IndexPair = tuple[int, int]

# Empirical: a session has at least three clips, and its mean spectrum differs from the next one's by 2 dB RMS and by
# 1.5 standard deviations. The two clips at the boundary show over half of that difference.
_MIN_SESSION_CLIPS = 3
_MIN_STEP_DB, _MIN_EFFECT_SIZE = 2.0, 1.5
_MIN_BOUNDARY_STEP_FRACTION = 0.5


def find_components(edges: Sequence[IndexPair]) -> list[list[int]]:
    """Return the connected components of the nodes in `edges`, each sorted, in the order of their first node."""
    if not edges:
        return []
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    endpoints = np.transpose(edges)
    node_count = endpoints.max() + 1
    graph = coo_array((np.ones(len(edges)), tuple(endpoints)), shape=(node_count, node_count))
    _, labels = connected_components(graph, directed=False)
    components = defaultdict(list)
    for node in np.unique(endpoints).tolist():
        components[labels[node]].append(node)
    return list(components.values())


def group_connected_clips(clips: Sequence[Clip], edges: Sequence[IndexPair], *, merge_existing: bool) -> list[Clip]:
    """Return `clips`, where each connected component has its first existing group, or one named after its first file.

    Args:
        edges: Pairs of indices into `clips`.
        merge_existing: Merge the existing groups that `edges` connect. If False, only ungrouped clips change.
    """
    if merge_existing:
        first_index_by_group: dict[str, int] = {}
        memberships = [(index, clip.group) for index, clip in enumerate(clips) if clip.group]
        edges = [*edges, *((first_index_by_group.setdefault(group, index), index) for index, group in memberships)]
    grouped_clips, used_names = list(clips), {clip.group for clip in clips}
    for indices in find_components(edges):
        name = next((clips[index].group for index in indices if clips[index].group), None)
        if name is None:
            first_clip = clips[indices[0]]
            name = f"{first_clip.full_label}/{first_clip.path.stem}".lstrip("/")
            while name in used_names:
                name += "+"
            used_names.add(name)
        for index in indices:
            if merge_existing or clips[index].group is None:
                grouped_clips[index] = replace(clips[index], group=name)
    return grouped_clips


def find_session_starts(spectra_db: np.ndarray) -> list[int]:
    """Return the indices at which a new recording session starts, by binary segmentation. Index 0 is omitted.

    Args:
        spectra_db: Shape (clips, bands), in file order.
    """
    starts, pending_ranges = [], [(0, len(spectra_db))]
    while pending_ranges:
        start, end = pending_ranges.pop()
        if offset := _find_change_point(spectra_db[start:end].astype(float)):
            starts.append(start + offset)
            pending_ranges += [(start, start + offset), (start + offset, end)]
    return sorted(starts)


def _find_change_point(spectra_db: np.ndarray) -> int | None:
    clip_count, band_count = spectra_db.shape
    if clip_count < 2 * _MIN_SESSION_CLIPS or not band_count:
        return None
    spectra_db = spectra_db - spectra_db.mean(axis=1, keepdims=True)  # The level varies within a session.
    candidates = np.arange(_MIN_SESSION_CLIPS, clip_count - _MIN_SESSION_CLIPS + 1)
    cumulative_sums = np.cumsum(spectra_db - spectra_db.mean(axis=0), axis=0)[candidates - 1]
    index = int(candidates[np.argmax((cumulative_sums**2).sum(axis=1) / (candidates * (clip_count - candidates)))])
    parts = np.split(spectra_db, [index])
    step_db = parts[0].mean(axis=0) - parts[1].mean(axis=0)
    pooled_std_db = np.sqrt(sum(part.var(axis=0).mean() * len(part) for part in parts) / (clip_count - 2))
    # A slow drift is one session: the step must also appear between the two clips at the boundary.
    is_abrupt = (spectra_db[index - 1] - spectra_db[index]) @ step_db > _MIN_BOUNDARY_STEP_FRACTION * step_db @ step_db
    is_large = np.sqrt(np.mean(step_db**2)) >= max(_MIN_STEP_DB, _MIN_EFFECT_SIZE * pooled_std_db)
    return index if is_abrupt and is_large else None
