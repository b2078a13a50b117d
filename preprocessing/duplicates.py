"""Detection of duplicate and overlapping clips, in time linear in the total duration.

A machine's stationary tones are the same in all its clips, but only a copy repeats the random fluctuation of its
noise. A frame's landmark encodes which FFT bin rose most in each of six bands. One sort brings equal landmarks
together, and a phase correlation verifies each candidate pair.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soxr

from humscope.core.parallel import map_on_all_cores
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.dsp import compute_power_spectrogram

_LANDMARK_RATE, _N_FFT, _HOP = 4000, 512, 64
LANDMARK_FRAME_S = _HOP / _LANDMARK_RATE
# Six bands of 32 bins span 125 Hz to 1.6 kHz, which every codec and microphone preserves, and fit in 30 bits.
_FIRST_BIN, _BAND_COUNT, _BITS_PER_BAND = 16, 6, 5
_BAND_SHIFTS = _BITS_PER_BAND * np.arange(_BAND_COUNT, dtype=np.uint32)
# Empirical, so that 0.5 s of shared audio is found. The rise spans one FFT length, so its two frames do not overlap.
_SMOOTHING_FRAMES, _RISE_FRAMES = 4, 8
#: The weight of a band's mean power in the denominator of the rise. Empirical.
_BAND_MEAN_WEIGHT = 0.5
#: The frames on which a match is scored: about 0.5 s on either side.
_CONTEXT_OFFSETS = np.arange(-30, 31, 3)
#: Empirical; about ten times the chance level of 1/32.
_MIN_SIMILARITY = 0.3
# These two limits keep the number of pairs linear. Many copies of one clip still form a connected chain.
_MAX_SORT_DISTANCE, _MAX_CANDIDATES_PER_CLIP = 3, 6

_CORRELATION_RATE = 8000
# Empirical: the longest and the shortest segment that is correlated, and the band that is used.
_MAX_CORRELATION_S, _MIN_CORRELATION_S = 3.0, 0.25
_CORRELATION_LOW_HZ, _CORRELATION_HIGH_HZ = 125, 3000
#: 50 ms, which covers an error of three frames in a candidate's offset.
_MAX_LAG_SAMPLES = _CORRELATION_RATE // 20
# Empirical: the envelope is smoothed over 40 ms, and its floor is 40 dB below its peak.
_ENVELOPE_SAMPLES, _ENVELOPE_FLOOR = _CORRELATION_RATE // 25, 0.01
#: A washer that repeats its stroke reaches 0.48, and a 16 kbit/s copy retains 0.63.
_MIN_CORRELATION = 0.55
#: Codecs pad a file by up to about 0.1 s.
_DUPLICATE_TOLERANCE_S = 0.15


@dataclass(frozen=True)
class AudioSignature[Source: (Path, np.ndarray)]:
    """What identifies the audio of one clip.

    Attributes:
        source: A file, or samples at `source_rate`.
        digest: A digest of the decoded samples.
        landmarks: The output of `compute_landmarks` for the complete clip.
    """

    source: Source
    duration_s: float
    digest: bytes
    landmarks: np.ndarray
    source_rate: int | None = None

    def read_samples(self, start_s: float, end_s: float) -> np.ndarray:
        """Return an interval at the rate of the phase correlation."""
        return Recording(self.source, rate=_CORRELATION_RATE, source_rate=self.source_rate).read(start_s, end_s)


@dataclass(frozen=True)
class Link:
    """The indices of two clips that share `shared_s` of audio, which is all of both if `is_duplicate`.

    `power_correlation` is near 1 for a copy, and lower if different machines were mixed with the same noise.
    """

    first: int
    second: int
    is_duplicate: bool
    shared_s: float
    power_correlation: float = 1.0


@dataclass(frozen=True)
class _Candidate:
    """Clip `second` may start `offset_s` after clip `first`. Their landmarks match at `match_time_s` in `first`."""

    first: int
    second: int
    offset_s: float
    match_time_s: float


def compute_landmarks(samples: np.ndarray, rate: int, frame_count: int) -> np.ndarray:
    """Return one landmark for every `LANDMARK_FRAME_S` of audio.

    Args:
        samples: Shape (samples,).
        rate: The sample rate in Hz.
        frame_count: The length to which the output is truncated or padded.

    Returns:
        uint32, shape (frame_count,). The landmark of silence and of padding is 0.
    """
    power = compute_power_spectrogram(soxr.resample(samples, rate, _LANDMARK_RATE, "LQ"), n_fft=_N_FFT, hop=_HOP)
    bands = power[:, _FIRST_BIN : _FIRST_BIN + (_BAND_COUNT << _BITS_PER_BAND)].reshape(len(power), _BAND_COUNT, -1)
    smoothed_count = max(len(bands) - _SMOOTHING_FRAMES + 1, 0)
    smoothed = np.add.reduce([bands[start : start + smoothed_count] for start in range(_SMOOTHING_FRAMES)])
    later, earlier = smoothed[_RISE_FRAMES:], smoothed[:-_RISE_FRAMES]
    total = later + earlier
    # The band's mean suppresses weak bins, which a codec changes most.
    rise = (later - earlier) / (total + _BAND_MEAN_WEIGHT * total.mean(axis=2, keepdims=True) + 1e-30)
    landmarks = (rise.argmax(axis=2).astype(np.uint32) << _BAND_SHIFTS).sum(axis=1, dtype=np.uint32)[:frame_count]
    return np.pad(landmarks, (0, frame_count - len(landmarks)))


def find_links[Source: (Path, np.ndarray)](signatures: Sequence[AudioSignature[Source]]) -> list[Link]:
    """Return enough links to connect all clips that share audio, which need not be one for every such pair."""
    first_index_by_digest: dict[bytes, int] = {}
    links, clip_landmarks = [], []
    for index, signature in enumerate(signatures):
        original_index = first_index_by_digest.setdefault(signature.digest, index)
        if original_index != index:
            links.append(Link(original_index, index, is_duplicate=True, shared_s=signature.duration_s))
        clip_landmarks.append(signature.landmarks if original_index == index else signature.landmarks[:0])

    def verify_candidate(candidate: _Candidate) -> Link | None:
        first, second = signatures[candidate.first], signatures[candidate.second]
        phase_correlation, power_correlation = _compute_correlations(*_read_shared_segments(first, second, candidate))
        if phase_correlation >= _MIN_CORRELATION:
            end_offset_s = candidate.offset_s + second.duration_s - first.duration_s
            is_duplicate = max(abs(candidate.offset_s), abs(end_offset_s)) <= _DUPLICATE_TOLERANCE_S
            shared_s = first.duration_s + min(end_offset_s, 0) - max(candidate.offset_s, 0)
            return Link(candidate.first, candidate.second, is_duplicate, shared_s, power_correlation)
        return None

    verified = map_on_all_cores(verify_candidate, _find_candidates(clip_landmarks), "Comparing clips", threads=True)
    return links + [link for link in verified if link]


def _find_candidates(clip_landmarks: Sequence[np.ndarray]) -> list[_Candidate]:
    """Return each clip's best pairs among those with an equal landmark and similar ones around it."""
    clip_starts = np.cumsum([0, *map(len, clip_landmarks)])
    landmarks = np.concatenate([np.empty(0, np.uint32), *clip_landmarks])
    frame_pairs = _match_landmarks(landmarks)
    clip_pairs = np.searchsorted(clip_starts, frame_pairs, side="right") - 1
    # One match represents all matches of two clips at the same offset.
    keys = np.column_stack([clip_pairs, frame_pairs[:, 1] - frame_pairs[:, 0]])
    order = np.lexsort(keys.T)
    is_new_key = np.diff(keys[order], axis=0, prepend=-1).any(axis=1)
    selected = order[is_new_key & (clip_pairs[order, 0] != clip_pairs[order, 1])]
    frame_pairs, clip_pairs = frame_pairs[selected], clip_pairs[selected]
    similarities = _compute_similarities(landmarks, frame_pairs, clip_starts[clip_pairs], clip_starts[clip_pairs + 1])

    candidates: dict[tuple[int, int], _Candidate] = {}
    counts = [0] * len(clip_landmarks)
    for match in np.argsort(-similarities, kind="stable")[: np.count_nonzero(similarities >= _MIN_SIMILARITY)]:
        first, second = clip_pairs[match].tolist()
        if (first, second) not in candidates and min(counts[first], counts[second]) < _MAX_CANDIDATES_PER_CLIP:
            counts[first] += 1
            counts[second] += 1
            first_s, second_s = ((frame_pairs[match] - clip_starts[clip_pairs[match]]) * LANDMARK_FRAME_S).tolist()
            candidates[first, second] = _Candidate(first, second, first_s - second_s, first_s)
    return [candidates[pair] for pair in sorted(candidates)]


def _match_landmarks(landmarks: np.ndarray) -> np.ndarray:
    """Return the frame indices of equal, non-zero landmarks, shape (matches, 2)."""
    table = np.empty(len(landmarks), "<u8")
    frames, values = table.view("<u4").reshape(-1, 2).T
    frames[:], values[:] = np.arange(len(landmarks), dtype=np.uint32), landmarks
    table.sort()
    matches = [
        np.flatnonzero((values[step:] == values[:-step]) & (values[step:] != 0))[:, np.newaxis] + [0, step]
        for step in range(1, _MAX_SORT_DISTANCE + 1)
    ]
    return frames[np.concatenate(matches)].astype(np.int64)


def _compute_similarities(
    landmarks: np.ndarray, frame_pairs: np.ndarray, clip_starts: np.ndarray, clip_ends: np.ndarray
) -> np.ndarray:
    """Return the fraction of equal bands in the frames around each match, shape (matches,)."""
    fraction_sums, frame_counts = np.zeros((2, len(frame_pairs)))
    for offset in _CONTEXT_OFFSETS:
        frames = frame_pairs + offset
        pairs = landmarks.take(frames, mode="clip")
        is_valid = ((clip_starts <= frames) & (frames < clip_ends) & (pairs != 0)).all(axis=1)
        differences = (pairs[:, :1] ^ pairs[:, 1:]) >> _BAND_SHIFTS & (1 << _BITS_PER_BAND) - 1
        fraction_sums += is_valid * (differences == 0).mean(axis=1)
        frame_counts += is_valid
    return fraction_sums / frame_counts


def _read_shared_segments[Source: (Path, np.ndarray)](
    first: AudioSignature[Source], second: AudioSignature[Source], candidate: _Candidate
) -> tuple[np.ndarray, np.ndarray]:
    """Return the aligned, equally long segments of both clips around the match."""
    offset_s = candidate.offset_s
    overlap_start_s, overlap_end_s = max(offset_s, 0.0), min(first.duration_s, offset_s + second.duration_s)
    centered_start_s = candidate.match_time_s - _MAX_CORRELATION_S / 2
    start_s = max(min(centered_start_s, overlap_end_s - _MAX_CORRELATION_S), overlap_start_s)
    end_s = min(start_s + _MAX_CORRELATION_S, overlap_end_s)
    first_samples = first.read_samples(start_s, end_s)
    second_samples = second.read_samples(start_s - offset_s, end_s - offset_s)
    return first_samples[: len(second_samples)], second_samples[: len(first_samples)]


def _compute_correlations(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """Return the peak of the phase correlation, which is near 0 for another recording, and of the plain one."""
    if len(first) < _MIN_CORRELATION_S * _CORRELATION_RATE:
        return 0.0, 0.0
    n_fft, window_function = 1 << (len(first) + _MAX_LAG_SAMPLES).bit_length(), np.hanning(len(first) - 1) ** 0.25
    # Every instant and every frequency has the same weight, so that neither a repeated stroke nor a tone correlates.
    spectra = [np.fft.rfft(_flatten_envelope(samples) * window_function, n_fft) for samples in (first, second)]
    cross_spectrum = spectra[0] * spectra[1].conj()
    frequencies_hz = np.fft.rfftfreq(n_fft, 1 / _CORRELATION_RATE)
    in_band = (frequencies_hz > _CORRELATION_LOW_HZ) & (frequencies_hz < _CORRELATION_HIGH_HZ)
    phases = cross_spectrum / np.maximum(np.abs(cross_spectrum), 1e-30)
    norm = np.linalg.norm(spectra[0][in_band]) * np.linalg.norm(spectra[1][in_band]) + 1e-30

    def find_peak(spectrum: np.ndarray) -> float:
        # The correlation's envelope is insensitive to a fractional delay and to inverted polarity.
        envelope = np.abs(np.fft.ifft(in_band * spectrum, n_fft)) * n_fft
        return float(max(envelope[:_MAX_LAG_SAMPLES].max(), envelope[-_MAX_LAG_SAMPLES:].max()))

    return find_peak(phases / in_band.sum()), find_peak(cross_spectrum / norm)


def _flatten_envelope(samples: np.ndarray) -> np.ndarray:
    emphasized = np.diff(samples)
    envelope = np.sqrt(np.convolve(emphasized**2, np.hanning(_ENVELOPE_SAMPLES), "same"))
    return emphasized / (envelope + _ENVELOPE_FLOOR * envelope.max() + 1e-20)
