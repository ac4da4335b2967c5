"""Turn files into a corpus that is ready to train on. `pipeline.py` leads through the steps.

inputs, ledger → reading, archives → chunks → parsers → filters, ngrams → selection → shards
"""
