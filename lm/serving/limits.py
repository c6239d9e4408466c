"""What one client, or all of them together, may ask. docs/serving.md states each limit."""

BODY_BYTES = 2 << 20
BODY_SECONDS = 30  # for a body to arrive
UNREAD_SECONDS = 30  # for a client to read some of an answer that is waiting for it
CHOICES = 128  # in a request: its prompts, times `n`
QUEUED_CHOICES = 256  # in all requests, whether they run or wait
MAX_TOKENS = 8192
REQUEST_TOKENS = 131_072  # its choices, times `max_tokens`
MESSAGES = 1024
STOP_STRINGS = 16
STOP_CHARACTERS = 256
