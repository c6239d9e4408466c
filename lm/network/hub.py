"""Models from Hugging Face's hub, and what its errors mean."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import TypeVar

from lm.config.addresses import redact, without_secrets
from lm.errors import UserError, log
from lm.network.downloads import TIMEOUT_SECONDS, NotDownloaded, require_permission
from lm.network.retries import busy_answer, causes, patiently

T = TypeVar("T")

MODEL_ALIASES = {
    "gpt2": "openai-community/gpt2",
    "gpt2-medium": "openai-community/gpt2-medium",
    "gpt2-large": "openai-community/gpt2-large",
    "gpt2-xl": "openai-community/gpt2-xl",
    "distilgpt2": "distilbert/distilgpt2",
}
_MODEL_ADVICE = "Check the name, or give a local folder in Hugging Face format."
_LOG_IN = "set HF_TOKEN to your access token, or run `hf auth login`"
# The errors of several libraries, which share no base class.
_NO_CONNECTION = re.compile(r"Connect|Timeout|Offline|Proxy|ReadError|RemoteProtocol")


class Unavailable(UserError):
    """The hub gave no answer now, which says nothing of what was asked for."""


class Busy(Unavailable):
    """The hub kept saying to come back later."""


def model_name(model: str | Path) -> str:
    """`model` as a hub name. A mistyped local path is refused here, and not sent to the hub."""
    name = without_secrets(str(model))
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
    for files in filter(None, (others, needed)):  # In this order, `needed` shows all is there.
        request = partial(huggingface_hub.snapshot_download, repository, allow_patterns=[*files])
        found = ask(request, f"the model {name} from the hub", _MODEL_ADVICE)
    return Path(found)


def _complete(repository: str, folder: Path, files: Sequence[str]) -> None:
    """Whatever filled the cache may not have asked for them all. Its listing says which exist."""
    if all((folder / file).exists() for file in files):
        return
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    missing = []
    with suppress(errors.CachedRepoTreeNotFoundError):
        listed = {file.path for file in get_cached_repo_tree(repository, revision=folder.name)}
        missing = [file for file in files if file in listed and not (folder / file).exists()]
    if missing:
        request = partial(
            snapshot_download, repository, revision=folder.name, allow_patterns=missing
        )
        try:
            with suppress(NotDownloaded):
                require_permission(repository)
                ask(request, ", ".join(missing), "Going on without.")
        except Busy:
            raise
        except UserError as error:
            log.warning("Warning: %s", error)


def tensor_names(name: str) -> set[str]:
    """From the headers of a model's weights alone, or none if those cannot be read."""
    from huggingface_hub import HfApi

    repository = MODEL_ALIASES.get(name, name)
    request = partial(HfApi().get_safetensors_metadata, repository, timeout=TIMEOUT_SECONDS)
    try:
        require_permission(name)
        return set(ask(request, f"the model {name} from the hub", "").weight_map)
    except Busy:
        raise
    except UserError:
        return set()


def cached(name: str, file: str = "config.json") -> Path | None:
    """The folder that holds this file of a model, if it has been downloaded."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # It is no hub name.
        if isinstance(path := try_to_load_from_cache(MODEL_ALIASES.get(name, name), file), str):
            return Path(path).parent
    return None


def ask(request: Callable[[], T], name: str, advice: str) -> T:
    """Makes a request about `name`, and again if the hub is busy."""
    with reading(name, advice):
        return patiently(request, "The hub")


@contextmanager
def reading(name: str, advice: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The hub's libraries pass on the errors of many others.
        kind, reason, remedy = _diagnose(error)
        reason = redact(" ".join(reason.split()))
        raise kind(f"Could not read {name} ({reason:.300}). {remedy.format(advice)}") from None


def _diagnose(error: BaseException) -> tuple[type[UserError], str, str]:
    """The hub's own reason if it gave one, and what to do, with {} for the caller's advice."""
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RevisionNotFoundError

    if (busy := busy_answer(error)) is not None:
        remedy = "Run the same command again later."
        if busy.status_code == 429:
            remedy += f" It allows more requests if you {_LOG_IN}."
        return Busy, f"the hub is busy: HTTP {busy.status_code}", remedy
    cause = error.__cause__ or error
    answer = next((e for e in (error, cause) if isinstance(e, HfHubHTTPError)), None)
    reason = (answer and answer.server_message) or str(cause) or repr(cause)
    if isinstance(answer, GatedRepoError):
        remedy = f"It is gated: ask for access on its page on the hub, then {_LOG_IN}."
        return UserError, reason, remedy
    if isinstance(answer, RevisionNotFoundError):
        return UserError, reason, "The hub has no such revision of it, or has it no longer."
    if answer and answer.response.status_code in (401, 403):
        return UserError, reason, f"{{}} If it is private, {_LOG_IN}."
    if answer and answer.response.status_code >= 500:
        return Unavailable, reason, "The fault is the hub's. Run the same command again later."
    if "CERTIFICATE_VERIFY_FAILED" in reason:
        remedy = "If your network has certificates of its own, name them in SSL_CERT_FILE. {}"
        return Unavailable, reason, remedy
    if any(_NO_CONNECTION.search(type(each).__name__) for each in causes(error)):
        return Unavailable, f"the hub cannot be reached: {reason}", "{}"
    return UserError, reason, "{}"
