"""Plain text: documents end to end, cut into windows."""

from lm.data.formats.base import ExampleFormat


class Text(ExampleFormat):
    pass
