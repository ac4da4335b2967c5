"""These limits bound the memory that reading needs, whatever a file holds."""

from lmp.errors import InputError

CHUNK_BYTES = 2**18
FRAGMENT_CHARACTERS = 2**20
# The longest books have under 20M characters.
RECORD_CHARACTERS = 64_000_000
# One JSON object may wrap a whole data set.
JSON_CHARACTERS = 1_000_000_000


def record_too_long(place: str, limit: int = RECORD_CHARACTERS) -> InputError:
    return InputError(
        f"{place}: a record is longer than the limit of {limit:,} characters. "
        "Look for a missing quote or line end, or save the text as .txt, which has no limit."
    )
