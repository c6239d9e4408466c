"""Example formats, a file each: plain text, prompts with answers, pairs, and labelled texts."""
