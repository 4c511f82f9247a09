"""Asks math-verify whether two answers have the same value, in a process of its own.

A sample such as `9^{9^{9^9}}` makes SymPy compute for ever inside one C call, which no alarm in Python can interrupt.
So this file also runs as a script, which the kernel ends when one comparison has used too much CPU time.
"""

import atexit
import json
import re
import signal
import subprocess
import sys
import threading
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any

_CPU_SECONDS = 5.0
_LAST_CHARACTERS = 4000  # a final answer is at the end, and math-verify's patterns are slow on long texts
_ONE_AT_A_TIME = threading.Lock()

_AS_ASCII = {0x2212: "-"} | {0xFF00 + code: chr(0x20 + code) for code in range(1, 0x5F)}  # a minus; full-width forms
_GROUP_SEPARATOR = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\[,;!: ]|[~'\u00a0\u2009\u202f])(?=\d{3}(?!\d))")
_SCIENTIFIC = re.compile(r"(?<![\w.])\d+(?:\.\d+)?[eE][-+]?\d{1,2}(?!\w)")
_CALCULATION = re.compile(r"<<[^<>]*>>")  # the notes in the solutions of GSM8K
_PRICE = re.compile(r"\$(?=\d)")
_DELIMITED = re.compile(r"\$|\\boxed|\\fbox|\\\(|\\\[")
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}")
_BARE_LATEX = re.compile(r"[^\s\\]*\\[a-zA-Z]\S*?(?=[.,;]?(?:\s|$))")
_BEFORE_A_NUMBER = re.compile(r"""[(\[{"'`*>:~≈“](?=[-.]?\d)""")


@lru_cache(maxsize=4096)  # a group's samples often agree
def is_same_value(right: str, given: str) -> bool | None:
    """Returns None if `right` has no value that math-verify can read."""
    with _ONE_AT_A_TIME:
        checker = _checker()
        assert checker.stdin and checker.stdout
        try:
            print(json.dumps([right[-_LAST_CHARACTERS:], given[-_LAST_CHARACTERS:]]), file=checker.stdin, flush=True)
            if line := checker.stdout.readline():
                verdict: bool | None = json.loads(line)
                return verdict
            status = checker.wait()
        except BaseException:  # its next line would be taken for the answer to another question
            _end(checker)
            raise
        _end(checker)
        if status != -signal.SIGPROF:
            raise RuntimeError(f"math-verify's process ended with status {status}")
        return False


@cache
def _checker() -> "subprocess.Popen[str]":
    # With a session of its own it does not get Ctrl-C, after which the run still finishes its step.
    command = [sys.executable, "-P", __file__]
    checker = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    )
    atexit.register(_end, checker)
    return checker


def _end(checker: "subprocess.Popen[str]") -> None:
    _checker.cache_clear()
    checker.kill()
    checker.wait()


def respelled(text: str) -> str:
    r"""Rewrites the spellings that math-verify would misread, and marks bare LaTeX as such.

    >>> [respelled(text) for text in (r"It is 8\,000", "1e-3", r"So 9\sqrt{2}.", "2 * 3 = 6\n#### 6")]
    ['It is 8000', '0.001', 'So $9\\sqrt{2}$.', '6']
    """
    # GSM8K puts its final answer after ####, and R1's prompt asks for it between tags.
    text = re.split(r"####(?=[^\n]*\s*\Z)|<answer>", text)[-1].partition("</answer>")[0].strip()
    text = _GROUP_SEPARATOR.sub("", text.translate(_AS_ASCII))
    text = _SCIENTIFIC.sub(lambda match: f"{Decimal(match[0]):f}", text)
    text = _CALCULATION.sub("", text)
    if len(_PRICE.findall(text)) == text.count("$"):  # none of them can close a formula
        text = text.replace("\\$", "").replace("$", "")
    if _DELIMITED.search(text):
        return text
    is_one_formula = not _WORD.search(re.sub(r"\\(?:text|begin|end)\w*\{[^{}]*\}", "", text)) and "\n" not in text
    if is_one_formula and re.search(r"[\\^a-zA-Zπ∞]|^[(\[].*,", text) and not re.match(r"[a-zA-Z]:", text):
        return f"${text.rstrip('.')}$"
    return _BARE_LATEX.sub(lambda match: f"${match[0]}$", text)


def _compare(right: str, given: str) -> bool | None:
    from math_verify import parse, verify

    def value_of(text: str) -> list[Any]:
        text = respelled(text)
        # math-verify sees a number only after a space, so it finds none in `(12)`.
        for spelling in (text, _BEFORE_A_NUMBER.sub(" ", text)):
            if values := parse(spelling, fallback_mode="no_fallback", parsing_timeout=None):
                return list(values)
        return []

    if not (wanted := value_of(right)):
        return None
    found = value_of(given)
    if found and getattr(wanted[0], "is_Integer", False) and _is_arithmetic_left_to_do(found[0]):
        return False
    return bool(verify(wanted, found, timeout_seconds=None))


def _is_arithmetic_left_to_do(value: Any) -> bool:
    """`3 + 4` has the value 7, but a model that is paid for it learns to repeat the question."""
    if not (getattr(value, "is_Add", False) or getattr(value, "is_Mul", False)):
        return False
    terms = [term for term in value.args if term != -1]
    return len(terms) > 1 and _is_integer_arithmetic(value)


def _is_integer_arithmetic(value: Any) -> bool:
    return bool(value.is_Integer or ((value.is_Add or value.is_Mul) and all(map(_is_integer_arithmetic, value.args))))


def _serve() -> None:
    import logging

    logging.disable()  # math-verify warns that its own time limits are off
    _compare(r"\frac{1}{2}", "0.5")  # the imports must not count against the first comparison
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        print(json.dumps(_compare(*json.loads(line))), flush=True)


if __name__ == "__main__":
    _serve()
