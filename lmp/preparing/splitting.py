"""Say which split each source belongs to, whether it is a file of DATA or lies in an archive."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from lmp.data.splits import Split, splits_of
from lmp.preparing.inputs import Input


def splits_by_source(inputs: Sequence[Input], sources: Iterable[str]) -> dict[str, Split]:
    """Return the split of each source. Within a training archive, the members' names decide."""
    of_input = {one.name: one.split for one in inputs}
    found: dict[str, Split] = {}
    members = defaultdict[str, list[str]](list)
    for source in dict.fromkeys(sources):
        owner = source
        while owner and owner not in of_input:
            owner = owner.rpartition("/")[0]
        found[source] = of_input.get(owner, "train")
        if owner != source and found[source] == "train":
            members[owner].append(source)
    for names in members.values():
        found.update(zip(names, splits_of(names), strict=True))
    return found
