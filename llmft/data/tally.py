"""What happened to a data set's rows: the counts for the summary, and the things that the user must be told."""

from dataclasses import dataclass, field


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

    @property
    def dropped(self) -> int:
        return self.without_targets + self.overlong + self.identical

    def line(self) -> str:
        reasons = {"without targets": self.without_targets, "too long": self.overlong, "identical": self.identical}
        why = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items() if count)
        return (
            f"{self.kept:,} kept, {self.truncated:,} truncated, {self.empty:,} empty, "
            f"{self.dropped:,} dropped{f' ({why})' if why else ''}, {self.skipped:,} skipped"
        )


@dataclass
class Tally:
    counts: Counts = field(default_factory=Counts)
    _general_notices: dict[str, None] = field(default_factory=dict)
    _row_notices: dict[str, tuple[int, str]] = field(default_factory=dict)

    def tell(self, text: str) -> None:
        """Records a notice about a file or the whole data set. The same text is shown only once."""
        self._general_notices[text] = None

    def note(self, text: str, place: str) -> None:
        """Records a notice about one row. Rows with the same text share one notice, which names the first of them."""
        count, first = self._row_notices.get(text, (0, place))
        self._row_notices[text] = (count + 1, first)

    def notices(self) -> list[str]:
        about_rows = [
            f"{text} ({count:,} rows; the first is {first})" if count > 1 else f"{text} (1 row: {first})"
            for text, (count, first) in self._row_notices.items()
        ]
        return [*self._general_notices, *about_rows]
