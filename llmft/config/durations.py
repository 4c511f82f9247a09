"""Parses the times of a recipe, such as `100ba`, `2ep` and `0.1dur`."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

_UNITS = "ba (steps), ep (epochs), sp (examples), tok (tokens) or dur (a share of max_duration)"


@dataclass(frozen=True)
class Duration:
    amount: float
    unit: str

    def __str__(self) -> str:
        return f"{int(self.amount) if self.amount == int(self.amount) else self.amount}{self.unit}"


def parse_duration(value: Any) -> Duration:
    if isinstance(value, Duration):
        return value
    text = str(value).strip().lower()
    if re.fullmatch(r"(\d+h)?(\d+m)?(\d+s)?|[\d.]+(sec|iter)", text) and text:
        raise ValueError(f"wall-clock and iteration times such as '{value}' are not supported; use {_UNITS}")
    match = re.fullmatch(r"(\d[\d_]*\.?\d*(?:e\+?-?\d+)?|\.\d+)\s*(ba|ep|sp|tok|dur)?", text)
    if not match or not math.isfinite(amount := float(match[1])):
        raise ValueError(f"'{value}' is not a time; write a number and then {_UNITS}, as in 100ba")
    unit = match[2] or "ep"
    if unit not in ("dur", "ep") and amount != int(amount):
        raise ValueError(f"'{value}' must be a whole number of {unit}; only ep and dur take fractions")
    if not match[2] and amount != int(amount):
        raise ValueError(f"'{value}' has no unit; write {value}ep for epochs, or {value}dur for a share of the run")
    return Duration(amount, unit)


Time = Annotated[Duration, PlainValidator(parse_duration, json_schema_input_type=str | int), PlainSerializer(str)]
