"""Text to token ids and back. `base.py` says what a tokenizer does, and `bpe.py` is ours."""
