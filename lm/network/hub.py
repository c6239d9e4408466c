"""Models and data sets from Hugging Face's hub."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from lm.errors import UserError, log
from lm.network.downloads import TIMEOUT_SECONDS, NotDownloaded, require_permission

MODEL_ALIASES = {
    "gpt2": "openai-community/gpt2",
    "gpt2-medium": "openai-community/gpt2-medium",
    "gpt2-large": "openai-community/gpt2-large",
    "gpt2-xl": "openai-community/gpt2-xl",
    "distilgpt2": "distilbert/distilgpt2",
}
_MODEL_ADVICE = "Check the name, or give a local folder in Hugging Face format."
_LOG_IN = "set HF_TOKEN to your access token, or run `hf auth login`"


def model_name(model: str | Path) -> str:
    """`model` as a hub name. A mistyped local path is refused here, and not sent to the hub."""
    name = str(model)
    owner = Path(name.split("/")[0])
    if name in MODEL_ALIASES or (
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not owner.exists() and owner.name != "runs"
    ):
        return name
    state = "is no run and no Hugging Face model" if Path(name).exists() else "does not exist"
    beside = [
        str(path) for path in Path(name).parent.glob("*") if path.is_dir() and str(path) != name
    ]
    nearest = "".join(f" Did you mean {path}?" for path in get_close_matches(name, beside, 1, 0.85))
    raise UserError(
        f"{name} {state}.{nearest} A model is a run folder, a folder in Hugging Face format, "
        f"owner/name on the hub, or one of {', '.join(MODEL_ALIASES)}."
    )


def model_files(name: str, needed: Sequence[str], others: Sequence[str] = ()) -> Path:
    """The local folder of a hub model's files. With one of `needed` cached, it needs no network."""
    import huggingface_hub

    repository = MODEL_ALIASES.get(name, name)
    if folder := next(filter(None, (cached(name, file) for file in needed)), None):
        _complete(repository, folder, others)
        return folder
    require_permission(f"The model {name}")
    with reading(f"the model {name} from the hub", _MODEL_ADVICE):
        for files in filter(None, (others, needed)):  # In this order, `needed` shows all is there.
            found = huggingface_hub.snapshot_download(repository, allow_patterns=[*files])
    return Path(found)


def _complete(repository: str, folder: Path, files: Sequence[str]) -> None:
    """Whatever filled the cache may not have asked for them all. Its listing says which exist."""
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    missing = []
    with suppress(errors.CachedRepoTreeNotFoundError):
        listed = {file.path for file in get_cached_repo_tree(repository, revision=folder.name)}
        missing = [file for file in files if file in listed and not (folder / file).exists()]
    if missing:
        try:
            with suppress(NotDownloaded), reading(", ".join(missing), "Going on without."):
                require_permission(repository)
                snapshot_download(repository, revision=folder.name, allow_patterns=missing)
        except UserError as error:
            log.warning("Warning: %s", error)


def tensor_names(name: str) -> set[str]:
    """From the headers of a model's weights alone, or none if those cannot be read."""
    from huggingface_hub import HfApi

    with suppress(UserError), reading(name, ""):
        require_permission(name)
        repository = MODEL_ALIASES.get(name, name)
        return set(HfApi().get_safetensors_metadata(repository, timeout=TIMEOUT_SECONDS).weight_map)
    return set()


def cached(name: str, file: str = "config.json") -> Path | None:
    """The folder that holds this file of a model, if it has been downloaded."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # It is no hub name.
        if isinstance(path := try_to_load_from_cache(MODEL_ALIASES.get(name, name), file), str):
            return Path(path).parent
    return None


def stream_dataset(name: str, config: str | None, split: str, advice: str) -> Any:
    """One split as a `datasets.IterableDataset`. `name` may also be a local folder."""
    from huggingface_hub import HfApi

    with reading(f"the data set {name}", advice):
        if not Path(name).is_dir():
            require_permission(f"The data set {name}")
            HfApi().dataset_info(name, timeout=TIMEOUT_SECONDS)  # `datasets` would retry at length.
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # It would call a second host.
        import datasets

        return datasets.load_dataset(name, config, split=split, streaming=True)


@contextmanager
def reading(name: str, advice: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The hub's libraries pass on the errors of many others.
        reason, remedy = _diagnose(error)
        raise UserError(
            f"Could not read {name} ({' '.join(reason.split()):.300}). {remedy.format(advice)}"
        ) from None


def _diagnose(error: BaseException) -> tuple[str, str]:
    """The hub's own reason if it gave one, and what to do, with {} for the caller's advice."""
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

    cause = error.__cause__ or error
    answer = next((e for e in (error, cause) if isinstance(e, HfHubHTTPError)), None)
    reason = (answer and answer.server_message) or str(cause) or repr(cause)
    if isinstance(answer, GatedRepoError):
        return reason, f"It is gated: ask for access on its page on the hub, then {_LOG_IN}."
    if answer and answer.response.status_code in (401, 403):
        return reason, f"{{}} If it is private, {_LOG_IN}."
    if "CERTIFICATE_VERIFY_FAILED" in reason:
        return reason, "If your network has certificates of its own, name them in SSL_CERT_FILE. {}"
    if "Connect" in type(cause).__name__:
        return f"the hub cannot be reached: {reason}", "{}"
    return reason, "{}"
