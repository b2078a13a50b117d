"""The geometry of a rolling-element bearing, and its characteristic fault frequencies."""

import math
from dataclasses import dataclass
from typing import Literal

from humscope.core.errors import UsageError

type Part = Literal["outer_race", "inner_race", "ball", "cage"]

MIN_RPM, MAX_RPM = 30, 60_000
_MIN_BALLS, _MAX_BALLS = 3, 200
# Catalog dimensions are rounded, so the balls of a full-complement bearing may appear to overlap slightly.
_FIT_TOLERANCE = 1.05
#: Of the pitch circle. Balls usually fill half of it or more, so a diameter that is ten times too small is below this.
_MIN_FILL_FRACTION = 0.12


@dataclass(frozen=True, kw_only=True)
class Bearing:
    """A bearing whose inner race turns with the shaft, and whose outer race is stationary.

    Attributes:
        rpm: The shaft speed in revolutions per minute.
        balls: The number of balls or rollers in one row.
        ball_diameter: In any unit of length.
        pitch_diameter: The diameter of the circle through the ball centers, in the same unit.
        contact_angle_deg: 0 for a deep-groove ball bearing.

    Raises:
        UsageError: If a value is out of range, or the balls do not fit on the pitch circle or are far too small for it.
    """

    rpm: float
    balls: int
    ball_diameter: float
    pitch_diameter: float
    contact_angle_deg: float = 0.0

    def __post_init__(self) -> None:
        if not MIN_RPM <= self.rpm <= MAX_RPM:
            raise UsageError(f"The shaft speed must be {MIN_RPM} to {MAX_RPM:,} rpm; got {self.rpm:g}.")
        if not 0 < self.ball_diameter < self.pitch_diameter < math.inf:
            raise UsageError(
                "The ball diameter must be above 0 and smaller than the pitch diameter; "
                f"got {self.ball_diameter:g} and {self.pitch_diameter:g}."
            )
        if not _MIN_BALLS <= self.balls <= _MAX_BALLS:
            raise UsageError(f"The number of balls in one row must be {_MIN_BALLS} to {_MAX_BALLS}; got {self.balls}.")
        if self.ball_diameter > _FIT_TOLERANCE * self.pitch_diameter * math.sin(math.pi / self.balls):
            raise UsageError(
                f"{self.balls} balls of diameter {self.ball_diameter:g} do not fit on a pitch diameter of "
                f"{self.pitch_diameter:g}. Give both in one unit, and count one row of balls."
            )
        if self.balls * self.ball_diameter < _MIN_FILL_FRACTION * math.pi * self.pitch_diameter:
            raise UsageError(
                f"{self.balls} balls of diameter {self.ball_diameter:g} are too small for a pitch diameter of "
                f"{self.pitch_diameter:g}. Check the decimal point, and give both in one unit."
            )
        if not 0 <= self.contact_angle_deg <= 90:
            raise UsageError(f"The contact angle must be 0 to 90 degrees; got {self.contact_angle_deg:g}.")

    @property
    def shaft_hz(self) -> float:
        """The rotation frequency of the shaft."""
        return self.rpm / 60

    @property
    def fault_rates_hz(self) -> dict[Part, float]:
        """BPFO, BPFI, twice BSF (a ball's defect strikes both races in each of its rotations) and FTF."""
        ratio = self.ball_diameter / self.pitch_diameter * math.cos(math.radians(self.contact_angle_deg))
        cage_hz = self.shaft_hz * (1 - ratio) / 2
        return {
            "outer_race": self.balls * cage_hz,
            "inner_race": self.balls * (self.shaft_hz - cage_hz),
            "ball": self.shaft_hz * self.pitch_diameter / self.ball_diameter * (1 - ratio**2),
            "cage": cage_hz,
        }
