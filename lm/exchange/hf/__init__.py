"""Importing from and exporting to the folders of Hugging Face Transformers."""
