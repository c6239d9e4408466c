"""The file in an export that tells lm how the model's examples were made."""

from pathlib import Path

from lm.files import write_json
from lm.ingest.readers.templates import Template
from lm.records import Record, read_record

FILE_NAME = "lm-template.json"
FORMAT_VERSION = 1


class _Stored(Record):
    format_version: int
    template: Template


def write_template(template: Template, folder: Path) -> None:
    """An export is passed on, so it holds no example's text."""
    record = template.model_dump(mode="json", exclude={"sample"})
    write_json(folder / FILE_NAME, {"format_version": FORMAT_VERSION, "template": record})


def read_template(folder: Path) -> Template | None:
    path = folder / FILE_NAME
    return read_record(path, _Stored, FORMAT_VERSION).template if path.exists() else None
