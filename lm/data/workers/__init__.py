"""Making a store with many workers, on datatrove's executors.

`plan.py` divides the files among tasks. Three stages of tasks follow, and `build.py` runs them:

1. `reading.py` filters and tokenizes each document, and writes keys that its copies would share.
2. `matching.py` takes a range of the keys, and finds the documents that repeat an earlier one.
3. `writing.py` leaves those out, and writes the rest as shards for training and for validation.

A task's files depend on the corpus alone and appear whole, and its result is written last. So a
task may be killed, or run twice.
"""
