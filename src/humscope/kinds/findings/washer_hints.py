"""The parts of a washing machine to inspect for a finding."""

from humscope.core.formatting import Phase
from humscope.core.results import Finding

#: Separates the drum's rates: about 1 revolution per second in the wash, and 7 to 27 in the spin.
_MAX_WASH_DRUM_HZ = 2.5
#: Noise below this frequency is a rumble.
_MAX_RUMBLE_HZ = 500.0

_BEARING = "the drum bearing: turn the empty drum by hand and feel for roughness or play"
_BELT, _PUMP = "the drive belt, for wear or slack", "the drain pump and its filter, for something caught"
_GAP = "the gap between drum and tub, for something caught"
_FEET = "the feet, for standing level"


def list_washer_hints(finding: Finding, phase: Phase | None) -> list[str]:
    """Return at most three checks that fit `finding` in `phase`, which is None if it is unknown."""
    if finding.kind == "tone":
        return [_BELT, "the door seal, for rubbing"] if phase == "wash" else [_BELT, _PUMP]
    if finding.kind == "broadband":
        if finding.high_hz < _MAX_RUMBLE_HZ:
            return [_BEARING, _FEET]
        return [_BEARING, _GAP] if phase == "wash" else [_BEARING, _PUMP, _GAP]
    if (finding.rate_hz or 0) < _MAX_WASH_DRUM_HZ:
        return ["the drum, for a coin, a zip or a shoe", "the drum's paddles, for a loose one"]
    if phase == "wash":  # The drum turns too slowly for this rate.
        return [_BELT, "the motor's pulley and mounting, for play"]
    return [
        "the load, for lying to one side",
        f"{_FEET}, and the transit bolts, for being left in",
        "the shock absorbers",
    ]
