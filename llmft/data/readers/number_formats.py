"""Writes a number, date or time as Excel shows it, for the common number formats.

A workbook stores a value and a format code, such as 0.075 and `0.0%`, and never the text `7.5%`. A code has up to four
sections between semicolons: for positive numbers, negative numbers, zero and text. A section is a row of tokens, each
of which stands for a part of the value or for literal text.

A code that is not understood here, such as a fraction or a condition, raises `UnknownFormat`. A guess would train the
model on text that the user never saw.
"""

import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache

Moment = datetime.date | datetime.time | datetime.timedelta

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|e[+-]0+|y+|m+|d+|h+|s+(?:\.0{1,3})?|.', re.IGNORECASE)
_COLOUR = re.compile(r"\[(black|blue|cyan|green|magenta|red|white|yellow|color ?\d+)\]", re.IGNORECASE)
# As in `[$€-407]`. A locale of over four digits, or with a comma, also chooses another calendar or other digits.
_CURRENCY_AND_LOCALE = re.compile(r"\[\$([^-\]]*)(-([0-9a-f]{1,4}|[a-z]{2,3}-[a-z-]+|x-[a-z0-9]+))?\]", re.IGNORECASE)
_ELAPSED = re.compile(r"\[(h+|m+|s+)\]")
_PLACEHOLDERS = ("0", "#", "?")
_PUNCTUATION = " $+-():!^&'~{}<>="
_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
"""These are spelled out because `strftime` would name months and days in the language of the process's locale."""
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_SECONDS_IN = {"h": 3600, "m": 60, "s": 1}
_EXCEL_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)  # with room for all digits of the largest float


class UnknownFormat(Exception):
    """The format code is not understood, or it cannot show this value."""


def general(number: float) -> str:
    """Writes Excel's 15 digits, as its formula bar does. How many a cell shows depends on the column's width."""
    return str(number) if isinstance(number, int) else f"{number:.15G}"


def format_number(number: float, code: str) -> str:
    """Returns the text of a number under a format code.

    >>> format_number(-1234.5, "#,##0.00;(#,##0.00)")
    '(1,234.50)'
    """
    sections = _sections(code)
    if number < 0 and len(sections) > 1:
        return _number_text(-number, sections[1]).strip()  # This section brings its own sign or brackets.
    if number == 0 and len(sections) > 2:
        return _number_text(0, sections[2]).strip()
    text = _number_text(abs(number), sections[0])
    if number < 0 and text != _number_text(0, sections[0]):  # A number that rounds to zero has no sign.
        text = f"-{text}"
    return text.strip()  # Formats pad with spaces to line numbers up.


def format_moment(moment: Moment, code: str) -> str:
    """Returns the text of a date, a time of day or a duration under a format code.

    >>> format_moment(datetime.datetime(2024, 3, 1, 14, 5), "d mmm yyyy h:mm AM/PM")
    '1 Mar 2024 2:05 PM'
    """
    tokens = _sections(code)[0]
    fields = _moment_fields(tokens)
    day, time = _day_and_time(moment, list(fields.values()))
    has_am_pm = "am/pm" in fields.values()
    pieces = []
    for index, token in enumerate(tokens):
        if index not in fields:
            pieces.append(token if token in ("/", ".", ",", "T") else _literal(token))
        elif fields[index].startswith(("y", "M", "d")):
            pieces.append(_date_field(fields[index], day))
        else:
            pieces.append(_time_field(fields[index], time, has_am_pm))
    return "".join(pieces).strip()


@lru_cache(maxsize=256)
def _sections(code: str) -> list[list[str]]:
    """Splits a code into its sections' tokens, and leaves out the section for text."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token.startswith(("[<", "[>", "[=")):  # A condition in any section changes which section applies.
            raise UnknownFormat
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    if len(sections) > 1 and "@" in sections[-1]:
        sections.pop()
    return sections


def _literal(token: str) -> str:
    """Returns the text of a token that stands for no part of the value."""
    if len(token) == 1:
        if token in _PUNCTUATION or not token.isascii():
            return token
    elif token.startswith('"'):
        return token[1:-1]
    elif token.startswith("\\"):
        return token[1]
    elif token.startswith("_"):  # This leaves a gap as wide as the character after it.
        return " "
    elif token.startswith("*") or _COLOUR.fullmatch(token):  # `*` fills whatever room the column has left.
        return ""
    elif currency := _CURRENCY_AND_LOCALE.fullmatch(token):
        return currency[1]
    raise UnknownFormat


def _number_text(number: float, tokens: list[str]) -> str:
    """Writes a number that is not negative by one section of a code."""
    value = Decimal(general(number)).scaleb(2 * tokens.count("%"))
    texts = _digits_by_token(value, tokens)
    pieces = []
    for index, token in enumerate(tokens):
        if index in texts:
            pieces.append(texts[index])
        elif token.lower() == "general" and not texts and "%" not in tokens:
            pieces.append(general(number))
        else:
            pieces.append(token if token == "%" else _literal(token))
    return "".join(pieces)


def _digits_by_token(value: Decimal, tokens: list[str]) -> dict[int, str]:
    """Returns the text of each placeholder, separator and exponent, by its index among the tokens."""
    placeholders = [index for index, token in enumerate(tokens) if token in _PLACEHOLDERS]
    if not placeholders:
        return {}
    point = tokens.index(".") if "." in tokens else len(tokens)
    whole_places = [index for index in placeholders if index < point]
    decimal_places = [index for index in placeholders if index > point]
    if not whole_places:
        raise UnknownFormat
    # Only a comma between placeholders groups thousands. Any other comma is left to be refused.
    commas = [index for index in range(whole_places[0], whole_places[-1]) if tokens[index] == ","]
    texts = dict.fromkeys([*whole_places, *commas], "")

    for index, token in enumerate(tokens):
        if token.lower().startswith(("e+", "e-")):
            if len(whole_places) > 1:  # This is engineering notation.
                raise UnknownFormat
            value, texts[index] = _mantissa_and_exponent(value, len(decimal_places), token)

    rounded = _EXCEL_ROUNDING.quantize(value, Decimal(1).scaleb(-len(decimal_places)))
    whole, _, decimals = f"{rounded:f}".partition(".")
    whole = _padding(whole.lstrip("0"), [tokens[index] for index in whole_places]) + whole.lstrip("0")
    if commas:
        if len(whole_places) + len(commas) <= whole_places[-1] - whole_places[0]:  # There is text among the digits.
            raise UnknownFormat
        texts[whole_places[0]] = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    else:
        # Digits fill the placeholders from the right, as in `000-0000`, and the first one takes all that remain.
        for index in reversed(whole_places[1:]):
            texts[index] = whole[-1:]
            whole = whole[:-1]
        texts[whole_places[0]] = whole

    decimals = decimals.rstrip("0")
    for position, index in enumerate(decimal_places):
        texts[index] = decimals[position : position + 1] or _padding("", [tokens[index]])
    if point < len(tokens):
        texts[point] = "." if any(texts[index] for index in decimal_places) else ""
    return texts


def _padding(digits: str, placeholders: list[str]) -> str:
    """Returns what the placeholders that get no digit show: `0` a zero, `?` a space, and `#` nothing."""
    unused = placeholders[: max(len(placeholders) - len(digits), 0)]
    return "".join(unused).replace("#", "").replace("?", " ")


def _mantissa_and_exponent(value: Decimal, decimals: int, token: str) -> tuple[Decimal, str]:
    """Splits a number for a token such as `E+00`. It rounds first, since 9.999 may become 1.00E+01."""
    rounded = Context(prec=decimals + 1, rounding=ROUND_HALF_UP).plus(value)
    exponent = rounded.adjusted() if rounded else 0
    sign = "-" if exponent < 0 else token[1].replace("-", "")
    return rounded.scaleb(-exponent), f"E{sign}{abs(exponent):0{len(token) - 2}}"


def _moment_fields(tokens: list[str]) -> dict[int, str]:
    """Returns the tokens that stand for a part of a date or time, by index. A month becomes `M`, and a minute `m`."""
    fields = {}
    for index, token in enumerate(map(str.lower, tokens)):
        if token[0] in "ymdhs" or token == "am/pm" or _ELAPSED.fullmatch(token):
            fields[index] = token
    # Excel writes both as `m`. It means minutes only after hours or before seconds.
    units = ["", *(field.lstrip("[")[0] for field in fields.values()), ""]
    for position, (index, field) in enumerate(fields.items(), 1):
        is_minute = len(field) <= 2 and (units[position - 1] == "h" or units[position + 1] == "s")
        if field.startswith("m") and not is_minute:
            fields[index] = field.upper()
    return fields


def _day_and_time(moment: Moment, fields: list[str]) -> tuple[datetime.date | None, datetime.timedelta]:
    """Returns the day, if there is one, and the time since its start, rounded as far as these fields show it."""
    if isinstance(moment, datetime.datetime):
        day = moment.date()
        time = moment - datetime.datetime.combine(day, datetime.time())
    elif isinstance(moment, datetime.date):
        return moment, datetime.timedelta()
    elif isinstance(moment, datetime.time):
        day = None
        time = datetime.datetime.combine(datetime.date.min, moment) - datetime.datetime.min
    else:
        day = None
        time = moment
    if time < datetime.timedelta():  # Excel shows a negative duration as ####.
        raise UnknownFormat
    if all(field.startswith(("y", "M", "d")) for field in fields):
        return day, time
    decimals = max(len(field.partition(".")[2]) for field in fields)
    unit = datetime.timedelta(seconds=1) / 10**decimals
    time = (time + unit / 2) // unit * unit
    if day and day < datetime.date.max:  # Rounding may pass midnight.
        day += datetime.timedelta(days=time.days)
    return day, time


def _date_field(field: str, day: datetime.date | None) -> str:
    if day is None:
        raise UnknownFormat
    width = len(field)
    if field.startswith("y"):
        return str(day.year) if width > 2 else f"{day.year % 100:02}"
    is_month = field.startswith("M")
    if width <= 2:
        return f"{day.month if is_month else day.day:0{width}}"
    name = _MONTHS[day.month - 1] if is_month else _WEEKDAYS[day.weekday()]
    if is_month and width == 5:
        return name[0]
    return name[:3] if width == 3 else name


def _time_field(field: str, time: datetime.timedelta, has_am_pm: bool) -> str:
    if field == "am/pm":
        return "AM" if time.seconds < 12 * 3600 else "PM"
    if elapsed := _ELAPSED.fullmatch(field):
        unit = datetime.timedelta(seconds=_SECONDS_IN[field[1]])
        return f"{time // unit:0{len(elapsed[1])}}"
    letters, point, zeros = field.partition(".")
    count = time.seconds // _SECONDS_IN[letters[0]] % 60
    if letters[0] == "h" and has_am_pm:
        count = count % 12 or 12
    return f"{count:0{min(len(letters), 2)}}{point}" + f"{time.microseconds:06}"[: len(zeros)]
