"""Models from Hugging Face's hub, and what its errors mean."""

import glob
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

from lm.config.addresses import redact, without_secrets
from lm.errors import UserError
from lm.network.downloads import TIMEOUT_SECONDS, NotDownloaded, require_permission
from lm.network.retries import DENIED_STATUSES, busy_answer, causes, patiently

T = TypeVar("T")

MODEL_ALIASES = {
    "gpt2": "openai-community/gpt2",
    "gpt2-medium": "openai-community/gpt2-medium",
    "gpt2-large": "openai-community/gpt2-large",
    "gpt2-xl": "openai-community/gpt2-xl",
    "distilgpt2": "distilbert/distilgpt2",
}
_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
COMMIT = re.compile(r"[0-9a-f]{40}")
_MODEL_ADVICE = "Check the name, or give a local folder in Hugging Face format."
_LOG_IN = "set HF_TOKEN to your access token, or run `hf auth login`"
# The errors of several libraries, which share no base class.
_NO_CONNECTION = re.compile(r"Connect|Timeout|Offline|Proxy|ReadError|RemoteProtocol")


class Unavailable(UserError):
    """The hub gave no answer now, which says nothing of what was asked for."""


class Busy(Unavailable):
    """The hub kept saying to come back later."""


def model_name(model: str | Path) -> str:
    """`model` as a hub name, which may end in @revision. What looks like a path is not sent."""
    name = without_secrets(str(model))
    given = name.partition("@")[0]
    owner, _, rest = given.partition("/")
    is_local = Path(owner).exists() or Path(name).exists() or owner == "runs"
    if given in MODEL_ALIASES or (rest and _NAME.fullmatch(given) and not is_local):
        return name
    state = "is no run and no Hugging Face model" if Path(name).exists() else "does not exist"
    beside = [
        str(path) for path in Path(name).parent.glob("*") if path.is_dir() and str(path) != name
    ]
    meant = get_close_matches(name, beside, n=1, cutoff=0.85)
    if _NAME.fullmatch(given) and not is_local:
        if (run := Path("runs", name)).is_dir():
            meant = [str(run)]
        else:
            try:  # The hub's first models had no owner, and it redirects their names.
                pinned(name)
                return name
            except Busy:
                raise
            except (Unavailable, NotDownloaded):
                state = "does not exist here, and could not be looked up on the hub"
            except UserError:
                state = "does not exist, here or on the hub"
    nearest = "".join(f" Did you mean {path}?" for path in meant)
    raise UserError(
        f"{name} {state}.{nearest} A model is a run folder, a folder in Hugging Face format, "
        f"owner/name on the hub, or one of {', '.join(MODEL_ALIASES)}."
    )


def repository(name: str) -> str:
    """A model's name without its revision, and in full if it is one of our short ones."""
    given = name.partition("@")[0]
    return MODEL_ALIASES.get(given, given)


def _revision(name: str) -> str | None:
    return name.partition("@")[2] or None


def pinned(name: str) -> str:
    """As `repository@commit`, so that all its files are of one version, whatever is pushed.

    With no revision, that is the cached version if there is one. A branch or a tag is looked up.
    """
    revision = _revision(name)
    if revision and COMMIT.fullmatch(revision):
        return f"{repository(name)}@{revision}"
    if (folder := _cached_folder(name)) is None:
        folder = _download(name, ["config.json"])
    elif revision:
        with suppress(NotDownloaded):
            folder = _download(name, ["config.json"])
    return f"{repository(name)}@{folder.name}"


def model_files(name: str, needed: Sequence[str], others: Sequence[str] = ()) -> Path:
    """The local folder of a hub model, with the first of `needed` that it has, and its `others`.

    With those cached, it needs no network. It never goes on without one that is known to exist.
    """
    name = pinned(name)
    listed = listing(name)
    if listed is None:  # Like Transformers, it can then only take the cache as it is.
        for file in needed:
            if folder := cached(name, file):
                return folder
        return _download(name, [*needed, *others])
    first = [file for file in needed if file in listed][:1]
    wanted = [*first, *(file for file in others if file in listed)]
    if missing := [file for file in wanted if not cached(name, file)]:
        return _download(name, missing, f"{', '.join(missing)} of ")
    return _cached_folder(name) or _download(name, needed)


def listing(name: str) -> frozenset[str] | None:
    """The files of a pinned model, unless they were never listed and the hub cannot be asked."""
    from huggingface_hub import errors, get_cached_repo_tree

    tree = partial(get_cached_repo_tree, repository(name), revision=name.partition("@")[2])
    with suppress(errors.CachedRepoTreeNotFoundError):
        return frozenset(file.path for file in tree())
    try:
        _download(name, ["config.json"])  # Any download brings the list into the cache.
        return frozenset(file.path for file in tree())
    except Busy:
        raise
    except (Unavailable, NotDownloaded, errors.CachedRepoTreeNotFoundError):
        return None


def _download(name: str, files: Sequence[str], which: str = "") -> Path:
    from huggingface_hub import snapshot_download

    source = repository(name)
    revision = _revision(name)
    require_permission(f"The model {source}")
    patterns = [glob.escape(file) for file in files]
    request = partial(snapshot_download, source, revision=revision, allow_patterns=patterns)
    advice = _MODEL_ADVICE
    if revision and COMMIT.fullmatch(revision):
        advice = f"All files must be of commit {revision:.7}. For the newest, give {source}@main."
    return Path(ask(request, f"{which}the model {source} from the hub", advice))


def _cached_folder(name: str) -> Path | None:
    from huggingface_hub import snapshot_download

    with suppress(FileNotFoundError, ValueError):  # It is not cached, or is no hub name.
        options: dict[str, Any] = {"allow_patterns": [], "local_files_only": True}
        return Path(snapshot_download(repository(name), revision=_revision(name), **options))
    return None


def tensor_names(name: str) -> set[str]:
    """From the headers of a model's weights alone, or none if those cannot be read."""
    from huggingface_hub import HfApi

    request = partial(
        HfApi().get_safetensors_metadata,
        repository(name),
        revision=_revision(name),
        timeout=TIMEOUT_SECONDS,
    )
    try:
        require_permission(name)
        return set(ask(request, f"the model {name} from the hub", "").weight_map)
    except Busy:
        raise
    except UserError:
        return set()


def cached(name: str, file: str = "config.json") -> Path | None:
    """The folder that holds this file of a model, if it has been downloaded."""
    folder = _cached_folder(name)
    return folder if folder and (folder / file).exists() else None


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
        error_type, reason, remedy = _diagnose(error)
        reason = redact(" ".join(reason.split()))
        raise error_type(
            f"Could not read {name} ({reason:.300}). {remedy.format(advice)}"
        ) from None


def _diagnose(error: BaseException) -> tuple[type[UserError], str, str]:
    """The hub's own reason if it gave one, and what to do, with {} for the caller's advice."""
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RevisionNotFoundError

    if (busy := busy_answer(error)) is not None:
        remedy = "Run the same command again later."
        if busy.status_code == HTTPStatus.TOO_MANY_REQUESTS:
            remedy += f" It allows more requests if you {_LOG_IN}."
        return Busy, f"the hub is busy: HTTP {busy.status_code}", remedy
    cause = error.__cause__ or error
    answer = next((e for e in (error, cause) if isinstance(e, HfHubHTTPError)), None)
    reason = str(cause) or repr(cause)
    if answer and answer.server_message:
        reason = answer.server_message
    if isinstance(answer, GatedRepoError):
        remedy = f"It is gated: ask for access on its page on the hub, then {_LOG_IN}."
        return UserError, reason, remedy
    if isinstance(answer, RevisionNotFoundError):
        return UserError, reason, "The hub has no such revision of it, or has it no longer. {}"
    if answer and answer.response.status_code in DENIED_STATUSES:
        return UserError, reason, f"{{}} If it is private, {_LOG_IN}."
    if answer and answer.response.status_code >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return Unavailable, reason, "The fault is the hub's. Run the same command again later."
    if "CERTIFICATE_VERIFY_FAILED" in reason:
        remedy = "If your network has certificates of its own, name them in SSL_CERT_FILE. {}"
        return Unavailable, reason, remedy
    if any(_NO_CONNECTION.search(type(each).__name__) for each in causes(error)):
        return Unavailable, f"the hub cannot be reached: {reason}", "{}"
    return UserError, reason, "{}"
