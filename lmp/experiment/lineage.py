"""Follow a run back through the models that it descends from."""

import os
from collections.abc import Iterator, Sequence

from lmp.data.dataset import Dataset
from lmp.data.readers.files import FileSource, LocalSource
from lmp.data.sources import Sources
from lmp.errors import InputError
from lmp.experiment import project
from lmp.experiment.folder import Experiment
from lmp.settings import Settings


def ancestors(settings: Settings) -> Iterator[Experiment]:
    """Yield the parent run, then its parent, and so on, for as long as they remain."""
    seen = set[str]()
    while (source := settings.train.init_from or settings.train.branch_from) and source not in seen:
        seen.add(source)
        try:
            ancestor = Experiment.existing(project.split_checkpoint(source)[0])
            settings = ancestor.settings()
        except InputError:
            return
        yield ancestor


def trained_on_validation_text(settings: Settings, dataset: Dataset) -> str | None:
    """Return the name of an ancestor that learned this task on files that are now scored."""
    for ancestor in ancestors(settings):
        old, texts, own = ancestor.settings(), ancestor.manifest().data, dataset.fingerprints()
        scores_the_same = texts.get("valid") == own["valid"] and (own["valid"] or texts == own)
        if old.task.kind != settings.task.kind or scores_the_same:
            continue
        local = [spec for spec in old.data.train if not spec.startswith(("hf:", "builtin:"))]
        try:
            trained = Sources(old.data.model_copy(update={"train": local, "valid": []})).train
        except InputError:  # Its text is gone.
            continue
        if _files(dataset.sources.valid or dataset.sources.train) & _files(trained):
            return ancestor.name
    return None


def _files(sources: Sequence[FileSource]) -> set[str]:
    local = (source for source in sources if isinstance(source, LocalSource))
    return {os.path.realpath(file.path) for source in local for file in source.files}
