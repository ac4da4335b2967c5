"""The examples of each fine-tuning task: how they are read, and the rows that they become."""

from lmp.data.labelled.base import Item
from lmp.data.labelled.questions import Question
from lmp.data.labelled.sentences import Sentence
from lmp.data.labelled.texts import Text

KINDS: dict[str, type[Item]] = {"classify": Text, "tag": Sentence, "span": Question}
