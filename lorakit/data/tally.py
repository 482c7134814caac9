"""What happened to the data on its way in. The data layer never prints; it keeps this account."""

from collections import Counter
from dataclasses import dataclass, field

MAX_REMARKS = 12
MAX_NAMES = 100


@dataclass
class Tally:
    dropped: Counter[str] = field(default_factory=Counter)
    """What is neither trained on nor held out. Each reason names its unit: lines, rows or tokens."""
    counted: Counter[str] = field(default_factory=Counter)
    """What was changed or is worth knowing, and how often."""
    unused: Counter[str] = field(default_factory=Counter)
    """Columns and fields that nothing reads, and the rows that have each."""
    remarks: dict[str, None] = field(default_factory=dict)

    def remark(self, message: str) -> None:
        self.remarks[message] = None

    def add(self, other: "Tally") -> None:
        self.dropped.update(+other.dropped)
        self.counted.update(other.counted)
        self.unused.update(other.unused)
        self.remarks |= other.remarks

    def drops(self) -> list[str]:
        return [f"Dropped {reason}: {count:,}." for reason, count in (+self.dropped).items()]

    def notices(self) -> list[str]:
        # A folder of a thousand files must not print a thousand guesses.
        remarks = list(self.remarks)
        if len(remarks) > MAX_REMARKS + 1:
            remarks[MAX_REMARKS:] = [f"And {len(remarks) - MAX_REMARKS:,} more notices like these."]
        if unused := [repr(name[:60]) for name in +self.unused]:
            more = f" and {len(unused) - MAX_NAMES:,} more" if len(unused) > MAX_NAMES else ""
            remarks.append(f"Columns that are not used: {', '.join(unused[:MAX_NAMES])}{more}.")
        return [*remarks, *(f"{what}: {count:,}." for what, count in self.counted.items() if count)]
