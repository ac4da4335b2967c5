"""Tokenize a folder of JSON Lines with datatrove: python trove.py FOLDER TOKENIZER OUT WORKERS"""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    folder, tokenizer, out, workers = sys.argv[1:]
    steps = [JsonlReader(folder), DocumentTokenizer(out, tokenizer, shuffle_documents=False)]
    LocalPipelineExecutor(steps, int(workers), int(workers), f"{out}/logs").run()
