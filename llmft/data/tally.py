"""Records what happened to a data set's rows: the counts for the summary, and the notices for the user."""

from dataclasses import astuple, dataclass, field

_MOST_ALIKE = 20
"""The most notices that differ only in what they quote. Keys that differ in every row must not fill the memory."""


@dataclass
class Counts:
    kept: int = 0
    truncated: int = 0
    """These rows are also counted in `kept`."""
    empty: int = 0
    without_targets: int = 0
    overlong: int = 0
    identical: int = 0
    skipped: int = 0
    labelled_false: int = 0
    filtered: int = 0
    """The rows that `preprocessing_fn` dropped."""
    split: int = 0
    """These rows are also counted in `kept`."""
    examples: int = 0
    """There is one example for each kept row, or for each of its pieces."""
    targets: int = 0
    targets_cut_off: int = 0
    """The target tokens lost to truncation, whether or not the row was left with any."""
    answers: int = 0
    answers_lost: int = 0
    """How many of `answers` end beyond `max_seq_len`."""

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(one + two for one, two in zip(astuple(self), astuple(other), strict=True)))

    @property
    def dropped(self) -> int:
        return sum(self._reasons_for_dropping().values())

    @property
    def all_kept_whole(self) -> bool:
        return not (self.truncated or self.split or self.empty or self.dropped or self.skipped)

    def line(self) -> str:
        why = ", ".join(f"{count:,} {reason}" for reason, count in self._reasons_for_dropping().items() if count)
        split = f"{self.split:,} split, " if self.split else ""
        return (
            f"{self.kept:,} kept, {split}{self.truncated:,} truncated, {self.empty:,} empty, "
            f"{self.dropped:,} dropped{f' ({why})' if why else ''}, {self.skipped:,} skipped"
        )

    def _reasons_for_dropping(self) -> dict[str, int]:
        return {
            "without targets": self.without_targets,
            "too long": self.overlong,
            "identical": self.identical,
            "labelled false": self.labelled_false,
            "by preprocessing_fn": self.filtered,
        }


@dataclass
class _Occurrences:
    """Holds, for each notice, the number of rows that it is about and the place of the first."""

    by_text: dict[str, tuple[int, str]] = field(default_factory=dict)

    def add(self, text: str, place: str, count: int = 1) -> None:
        if text in self.by_text or self._has_room_for(text):
            earlier, first = self.by_text.get(text, (0, place))
            self.by_text[text] = (earlier + count, first)

    def _has_room_for(self, text: str) -> bool:
        before_quote = text.partition("'")[0]
        return sum(other.partition("'")[0] == before_quote for other in self.by_text) < _MOST_ALIKE

    def extend(self, later: "_Occurrences") -> None:
        for text, (count, place) in later.by_text.items():
            self.add(text, place, count)


@dataclass
class Tally:
    counts: Counts = field(default_factory=Counts)
    longest: int = 0
    """The length in tokens of the longest sequence, before any truncation."""
    _general_notices: dict[str, None] = field(default_factory=dict)
    _row_notices: _Occurrences = field(default_factory=_Occurrences)

    def tell(self, text: str) -> None:
        """Records a notice about a file or the whole data set. The same text is shown only once."""
        self._general_notices[text] = None

    def note(self, text: str, place: str) -> None:
        """Records a notice about one row. Rows with the same text share one notice, which names the first of them."""
        self._row_notices.add(text, place)

    def extend(self, later: "Tally") -> None:
        """Adds the tally of later rows, or of a later stage."""
        self.counts += later.counts
        self.longest = max(self.longest, later.longest)
        self._general_notices |= later._general_notices
        self._row_notices.extend(later._row_notices)

    def reword(self, text: str, new_text: str) -> None:
        """Completes a notice with what is known only after the last row."""
        notices = self._row_notices.by_text
        self._row_notices.by_text = {new_text if old == text else old: rows for old, rows in notices.items()}

    def notices(self) -> list[str]:
        notices = list(self._general_notices)
        for text, (count, first) in self._row_notices.by_text.items():
            rows = f"{count:,} rows; the first is {first}" if count > 1 else f"1 row: {first}"
            notices.append(f"{text} ({rows})")
        return notices


@dataclass(frozen=True)
class RowNotes:
    """Records notices about one row in a tally, for code that need not know the row's place."""

    tally: Tally = field(default_factory=Tally)
    place: str = ""
    _noted: set[str] = field(default_factory=set)

    def note(self, text: str) -> None:
        if text not in self._noted:  # A row counts once, however many of its messages give the same cause.
            self._noted.add(text)
            self.tally.note(text, self.place)
