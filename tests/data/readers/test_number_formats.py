from datetime import date, datetime, time, timedelta

import pytest

from llmft.data.readers.number_formats import UnknownFormat, format_moment, format_number

ACCOUNTING = r'_-* #,##0.00\ "€"_-;\-* #,##0.00\ "€"_-;_-* "-"??\ "€"_-;_-@_-'


@pytest.mark.parametrize(
    ("number", "code", "text"),
    [
        (2.5, "0", "3"),
        (999.999, "#,##0.00", "1,000.00"),
        (1e21, "#,##0", "1,000,000,000,000,000,000,000"),
        (5, "0,000", "0,005"),
        (0.5, "#.##", ".5"),
        (5, "0.##", "5"),
        (1.204, "0.0##", "1.204"),
        (1.2, "0.0##", "1.2"),
        (-5, '"$"0.00', "-$5.00"),
        (-0.001, "0.00", "0.00"),
        (-5, "0;@", "-5"),
        (-5, "0;[Red]0", "5"),
        (0, '0;-0;"none"', "none"),
        (5, ";;;", ""),
        (5, '0"; %"', "5; %"),
        (-1234.5, ACCOUNTING, "-1,234.50 €"),
        (0, ACCOUNTING, "-   €"),
        (1234, "[$$-409]#,##0", "$1,234"),
        (1234, "00000-0000", "00000-1234"),
        (1234567, "00-00", "12345-67"),
        (1.5, 'General" kg"', "1.5 kg"),
        (9.999, "0.00E+00", "1.00E+01"),
        (0.00012, "0.0E+0", "1.2E-4"),
        (1200, "0.0E-00", "1.2E03"),
        (0, "0.00E+00", "0.00E+00"),
    ],
)
def test_a_number(number, code, text):
    assert format_number(number, code) == text


@pytest.mark.parametrize(
    ("moment", "code", "text"),
    [
        (date(2024, 3, 1), r"[$-409]dddd\,\ mmmm\ d\,\ yyyy;@", "Friday, March 1, 2024"),
        (date(2004, 3, 1), "ddd d-mmm-yy", "Mon 1-Mar-04"),
        (date(2024, 3, 1), 'yyyy"年"m"月"d"日"', "2024年3月1日"),
        (datetime(2024, 3, 1, 4, 5, 6), "YYYY-MM-DDTHH:MM:SS", "2024-03-01T04:05:06"),
        (datetime(2024, 3, 1, 23, 59, 59, 700_000), "yyyy-mm-dd hh:mm:ss", "2024-03-02 00:00:00"),
        (datetime(2024, 3, 1, 23, 59, 59, 700_000), "yyyy-mm-dd", "2024-03-01"),
        (time(0, 5), "h:mm AM/PM", "12:05 AM"),
        (time(12, 5), "h:mm AM/PM", "12:05 PM"),
        (time(1, 2, 3, 456_000), "mm:ss.00", "02:03.46"),
        (timedelta(hours=25, seconds=7), "[mm]:ss", "1500:07"),
    ],
)
def test_a_date_or_a_time(moment, code, text):
    assert format_moment(moment, code) == text


@pytest.mark.parametrize(
    "code", ["# ?/?", "0;[<-9]0.0", '0.0,,"M"', "##0.0E+0", "[DBNum1]0", "[$-2000401]0", "0 kg", "#,##0-00", ".00"]
)
def test_a_number_format_that_is_not_understood(code):
    with pytest.raises(UnknownFormat):
        format_number(1234.5, code)


@pytest.mark.parametrize(
    ("moment", "code"),
    [
        (date(2024, 3, 1), "[$-411]ge.m.d"),
        (date(2024, 3, 1), "[$-1070000]d/m/yy"),
        (time(14, 5), "h A/P"),
        (time(14, 5), "yyyy-mm-dd"),
        (timedelta(hours=-6), "[h]:mm"),
    ],
)
def test_a_date_or_a_time_that_its_format_cannot_show(moment, code):
    with pytest.raises(UnknownFormat):
        format_moment(moment, code)
