"""Finds sets of healthy clips that have few tones and resonances in common, as those of different machines have."""

import numpy as np

from humscope.core.formatting import format_list
from humscope.kinds.profile.detector import ProfileDetector
from humscope.kinds.profile.distances import normalize_vectors
from humscope.kinds.profile.segments import format_segment_names

# Empirical; tuned on the sets of benchmarks/profile_curation.py.
_MIN_CLUSTER_SIZE = 3
#: The geometric mean of the similarities within two clusters. Below it, they have too little structure to compare.
_MIN_COHESION = 0.1
#: The similarity between two clusters over that mean. The operating modes of one machine mostly have 0.3 or more.
_MAX_DISTINCT_RATIO = 0.25


def list_cluster_warnings(detector: ProfileDetector) -> list[str]:
    """Return a warning if the healthy audio, of several recordings, seems to be of several machines."""
    groups = detector.groups
    if len({group.source for group in groups}) == 1:
        return []
    clusters = _find_clusters(_compute_similarities(detector))
    if len(clusters) < 2:
        return []
    names = (format_list(format_segment_names([groups[index] for index in cluster], groups)) for cluster in clusters)
    listing = "; ".join(f"({number}) {text}" for number, text in enumerate(names, start=1))
    return [
        f"The audio holds {len(clusters)} distinct sounds: {listing}. If they are different machines, learn a profile "
        "of each, because a shared one misses more faults. If they are operating modes of one machine, ignore this."
    ]


def _compute_similarities(detector: ProfileDetector) -> np.ndarray:
    """Return the mean cosine of the fine structures and of the resonances, shape (groups, groups)."""
    features, group_indices = detector.baseline.features, detector.baseline.group_indices
    vectors = np.hstack([normalize_vectors(features.fine_structure), normalize_vectors(features.resonance)])
    means = np.stack([vectors[group_indices == index].mean(axis=0) for index in range(len(detector.groups))])
    return means @ means.T / 2


def _find_clusters(similarities: np.ndarray) -> list[list[int]]:
    """Merge by average linkage until only distinct clusters remain, and return the indices of each."""
    clusters = [[index] for index in range(len(similarities))]
    sums = similarities - np.diag(similarities.diagonal())
    while True:
        sizes = np.array(list(map(len, clusters)))
        linkages = sums / np.outer(sizes, sizes)
        cohesions = np.maximum(sums.diagonal() / np.maximum(sizes * (sizes - 1), 1), 0)
        pair_cohesions = np.sqrt(np.outer(cohesions, cohesions))
        is_comparable = (np.minimum.outer(sizes, sizes) >= _MIN_CLUSTER_SIZE) & (pair_cohesions >= _MIN_COHESION)
        can_merge = np.triu(~is_comparable | (linkages >= _MAX_DISTINCT_RATIO * pair_cohesions), k=1)
        if not can_merge.any():
            return list(map(sorted, clusters))
        first, second = divmod(int(np.where(can_merge, linkages, -np.inf).argmax()), len(clusters))
        clusters[first] += clusters.pop(second)
        sums[first] += sums[second]
        sums[:, first] += sums[:, second]
        sums = np.delete(np.delete(sums, second, axis=0), second, axis=1)
