"""What a reading met on its way, to tell the user afterwards."""

from dataclasses import dataclass, field


@dataclass
class Tally:
    files: int = 0
    position: int = 0
    """Stored bytes consumed, out of `Source.size`."""
    empty: int = 0
    repaired: int = 0
    """Halves of surrogate pairs, which UTF-8 cannot hold, that became U+FFFD."""
    titles: int = 0
    """Rows above the header of a table."""
    skipped: dict[str, int] = field(default_factory=dict)
    """How many files or folders of each kind, which is named in the singular."""
    fields: list[str] = field(default_factory=list)

    def skip(self, kind: str, count: int = 1) -> None:
        self.skipped[kind] = self.skipped.get(kind, 0) + count

    def remarks(self) -> list[str]:
        phrases = []
        if self.fields:
            names = ", ".join(f'"{name}"' for name in self.fields)
            phrases.append(f"field{'s' * (len(self.fields) > 1)} {names}")
        if self.empty:
            phrases.append(_counted(self.empty, "empty row"))
        if self.titles:
            phrases.append(f"{_counted(self.titles, 'row')} above the header")
        if self.repaired:
            phrases.append(f"{_counted(self.repaired, 'broken character')} replaced by U+FFFD")
        if self.skipped:
            kinds = sorted(self.skipped.items(), key=lambda item: (-item[1], item[0]))
            phrases.append("skipped " + ", ".join(_counted(n, kind) for kind, n in kinds))
        return phrases


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
