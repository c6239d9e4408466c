"""A MODEL in a bucket: a run, one of its checkpoints, or a folder in Hugging Face's format."""

import re
from collections.abc import Mapping
from pathlib import Path

from lm.errors import UserError
from lm.files import cache_folder, digest
from lm.network.bucket_copies import copy_of_files, download_missing
from lm.network.buckets import Bucket, is_bucket
from lm.network.storage import Listed
from lm.runs.mirror.contents import (
    BEST,
    LOGS,
    OUTCOME,
    SETTINGS,
    MirrorContents,
    checkpoint_folder,
    is_of_the_base,
)
from lm.tokenizer.base import FILE_NAME as TOKENIZER_FILE

_IN_A_RUN = re.compile(r"(.+?)(/checkpoints(?:/(\d+|\*))?)?")
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".h5", ".msgpack", ".onnx", ".gguf", ".ot", ".tflite")


def local_model(name: str | Path, *, last: int = 1, with_optimizer: bool = False) -> str | Path:
    """The name as it is, or if it is in a bucket, that of its copy in the cache.

    Of a run, only the checkpoint that is meant is copied, and those before it, up to `last` in all.
    """
    if not is_bucket(name):
        return name
    address = Bucket.at(name)
    parts = _IN_A_RUN.fullmatch(address.root)
    assert parts is not None
    bucket = Bucket(address.scheme, parts[1])
    contents = MirrorContents.of(bucket)
    if contents.has_run and TOKENIZER_FILE in contents.files:
        steps = _steps_meant(contents, parts[2], parts[3])
        if last > 1:
            earlier = [step for step in contents.steps if step <= steps[0]]
            steps = sorted({*earlier[-last:], *steps})
        folder = _copy_of_run(contents, bucket.name, steps, with_optimizer)
        return f"{folder}{parts[2] or ''}"
    return _copy_of_folder(address)


def _steps_meant(contents: MirrorContents, inside: str | None, step: str | None) -> list[int]:
    steps, best = contents.steps, contents.best()
    if not steps:
        raise UserError(f"{contents.storage} has no checkpoint yet.")
    if step and step != "*":
        if int(step) not in steps:
            kept = ", ".join(map(str, steps))
            raise UserError(f"{contents.storage} has no checkpoint {step}. It has: {kept}.")
        return [int(step)]
    if inside:
        return steps
    return [best.step, steps[-1]] if best and best.stopped_at == steps[-1] else steps[-1:]


def _copy_of_run(
    contents: MirrorContents, name: str, steps: list[int], with_optimizer: bool
) -> Path:
    """Each state of the mirror has its own folder, so none changes while a command reads it."""
    own = {n: contents.files[n] for n in (*LOGS, BEST, OUTCOME) if n in contents.files}
    manifests = [contents.by_step[step] for step in steps]
    state = [str(contents.storage), manifests, own.get(BEST)]
    folder = cache_folder("buckets").absolute() / digest(state)[:32] / name
    files = {n: file for n, file in contents.files.items() if is_of_the_base(n)}
    for step in steps:
        for inner, file in contents.by_step[step].items():
            if with_optimizer or not inner.startswith("optimizer/"):
                files[f"{checkpoint_folder(step)}/{inner}"] = file
    # It is no run until it has its settings, so those come last.
    files |= own | {n: contents.files[n] for n in (TOKENIZER_FILE, SETTINGS)}
    download_missing(contents.storage, files, folder)
    return folder


def _copy_of_folder(bucket: Bucket) -> Path:
    listed = bucket.listing()
    if not listed:
        raise UserError(f"{bucket} does not exist.")
    if SETTINGS not in listed:
        raise UserError(f"{bucket} is no run and no Hugging Face model.")
    return copy_of_files(bucket, _without_other_weights(listed))


def _without_other_weights(listed: Mapping[str, Listed]) -> dict[str, Listed]:
    """A folder often holds its weights in several formats, and a trainer's checkpoints too."""
    has_safetensors = any(name.endswith(".safetensors") and "/" not in name for name in listed)
    return {
        name: file
        for name, file in listed.items()
        if not name.endswith(_OTHER_WEIGHTS) or not (has_safetensors or "/" in name)
        if "/" not in name or not name.endswith(".safetensors")
    }
