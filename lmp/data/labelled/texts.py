"""Texts, or pairs of texts, with one label each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from lmp.config.layers import Layer
from lmp.config.schema import Settings, TaskSettings, chosen
from lmp.data.labelled.base import Item
from lmp.data.readers import ReadStats, open_source
from lmp.data.readers.columns import Columns
from lmp.data.rows import Row, frame
from lmp.data.tokenizers import Tokenizer
from lmp.errors import InputError


@dataclass(eq=False)
class Text(Item):
    parts: tuple[str, ...]
    label: str = ""
    place: str = ""

    @classmethod
    def open(cls, spec: str, settings: Settings, stats: ReadStats) -> tuple[str, Iterator[Self]]:
        data = settings.data
        source = open_source(spec, data)

        def read() -> Iterator[Self]:
            for table in source.tables(stats, data.field or data.label_field):
                columns = Columns(table, data, stats)
                labels = columns.label()
                names = [labels, *columns.texts(labels)]
                for place, (label, *parts) in columns.cells(names):
                    if not "".join(parts).strip():
                        stats.empty += 1
                    elif not label.strip():
                        raise InputError(f'{place} has no "{labels}". Add one, or remove the row.')
                    else:
                        yield cls(tuple(part.strip() for part in parts), label.strip(), place)

        return source.spec, read()

    @classmethod
    def from_prompt(cls, prompt: str) -> Self:
        return cls(tuple(part.strip() for part in prompt.split("\t", 1)))

    @classmethod
    def implied(cls, items: Sequence[Self]) -> Layer:
        labels = sorted({item.label for item in items})
        if all(map(str.isdecimal, labels)):
            labels.sort(key=int)
        return {"task.labels": labels, "task.paired": len(items[0].parts) == 2}

    def texts(self) -> tuple[str, ...]:
        return self.parts

    def content(self) -> Any:
        return self.parts, self.label

    def check(self, task: TaskSettings) -> None:
        if task.paired is not None and task.paired != (len(self.parts) == 2):
            found, wanted = ("one text", "two") if task.paired else ("two texts", "one")
            how = "data.pair_field names the second" if self.place else "a tab separates them"
            place = self.place or "A prompt"
            raise InputError(
                f"{place} has {found}, and the model reads {wanted}. In a pair, {how}."
            )

    def labels(self) -> Iterator[tuple[str, str]]:
        yield self.place, self.label

    def rows(self, tokenizer: Tokenizer, settings: Settings) -> list[Row]:
        """What does not fit is cut from the end of the longer part."""
        parts = [tokenizer.encode(part) for part in self.parts]
        room, total = chosen(settings.model.context) - 1 - len(parts), sum(map(len, parts))
        if len(parts) == 2:
            del parts[1][max(room // 2, room - len(parts[0])) :]
        del parts[0][room - sum(map(len, parts[1:])) :]
        row = frame(tokenizer, *parts)
        row.cut, row.positions, row.targets = total > room, [0], [self.label]
        return [row]
