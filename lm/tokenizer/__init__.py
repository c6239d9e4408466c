"""Text to token ids and back. Every kind of tokenizer is a vocabulary that tiktoken runs."""
