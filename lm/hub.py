"""Everything that touches the network: Hugging Face's hub, and plain downloads."""

import http.client
import os
import re
import shutil
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from difflib import get_close_matches
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from lm.errors import UserError, log
from lm.files import cache_folder, digest, read_json, replacing

MODEL_ALIASES = {
    "gpt2": "openai-community/gpt2",
    "gpt2-medium": "openai-community/gpt2-medium",
    "gpt2-large": "openai-community/gpt2-large",
    "gpt2-xl": "openai-community/gpt2-xl",
    "distilgpt2": "distilbert/distilgpt2",
}
SHARD_INDEX = "model.safetensors.index.json"
PROBE_SECONDS = 5
DOWNLOAD_SECONDS = 30


class NotDownloaded(UserError):
    """Something that only a download could give, inside `no_downloads`."""


_downloads_allowed = ContextVar("downloads_allowed", default=True)


@contextmanager
def no_downloads() -> Iterator[None]:
    token = _downloads_allowed.set(False)
    try:
        yield
    finally:
        _downloads_allowed.reset(token)


def _require_permission(wanted: str) -> None:
    if not _downloads_allowed.get():
        raise NotDownloaded(f"{wanted} is not cached, and a dry run downloads nothing.")


def require_hub(wanted: str, advice: str) -> None:
    """Fails within seconds if the hub is out of reach; its own client would retry for minutes."""
    from huggingface_hub import constants

    _require_permission(wanted)
    if constants.HF_HUB_OFFLINE:
        raise UserError(f"{wanted} is not cached, and HF_HUB_OFFLINE is set. {advice}")
    try:
        request = urllib.request.Request(constants.ENDPOINT, method="HEAD")
        urllib.request.urlopen(request, timeout=PROBE_SECONDS).close()
    except urllib.error.HTTPError:
        pass  # Any answer shows that someone is there.
    except (OSError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise UserError(
            f"{wanted} is not cached, and {constants.ENDPOINT} cannot be reached ({reason}). "
            f"{advice}"
        ) from None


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


def model_files(name: str, filenames: Sequence[str]) -> Path:
    """The local folder that holds these files of a hub model. A cached one needs no network."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository = MODEL_ALIASES.get(name, name)
    cached = [try_to_load_from_cache(repository, filename) for filename in filenames]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0])).parent
    advice = "Check the name, or give a local folder in Hugging Face format."
    require_hub(f"The model {name}", advice)
    for filename in filenames:
        try:
            path = hf_hub_download(repository, filename)
        except Exception as error:  # The client's errors have no common base class.
            reason = str(error.__cause__ or error).strip().splitlines()[0]
            raise UserError(
                f"{name} is no local folder, and the hub did not give {repository}/{filename} "
                f"({reason}). {advice}"
            ) from None
    return Path(path).parent


def is_cached(name: str, filename: str = "config.json") -> bool:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # It is no hub name.
        return isinstance(try_to_load_from_cache(MODEL_ALIASES.get(name, name), filename), str)
    return False


def fetch_if_there(name: str, filename: str) -> bool:
    """For a file that a model need not have. The hub's client remembers one that is missing."""
    from huggingface_hub import try_to_load_from_cache

    if try_to_load_from_cache(MODEL_ALIASES.get(name, name), filename) is None:
        with suppress(UserError):
            model_files(name, [filename])
    return is_cached(name, filename)


def model_weights(name: str) -> Path:
    """The local folder that holds a hub model's safetensors, in one file or in shards."""
    if not is_cached(name, SHARD_INDEX):
        try:
            return model_files(name, ["model.safetensors"])
        except UserError as error:
            try:
                model_files(name, [SHARD_INDEX])
            except UserError:
                raise UserError(
                    f"{error} lm reads safetensors only, and never unpickles."
                ) from None
    return model_files(name, shard_names(model_files(name, [SHARD_INDEX])))


def shard_names(folder: Path) -> list[str]:
    index = read_json(folder / SHARD_INDEX)
    places = index.get("weight_map") if isinstance(index, dict) else None
    names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise UserError(f"{folder / SHARD_INDEX} should map tensors to files in its own folder.")
    return names


def stream_dataset(name: str, config: str | None, split: str, advice: str) -> Any:
    """One split as a `datasets.IterableDataset`. `name` may also be a local folder."""
    if not Path(name).is_dir():
        require_hub(f"The data set {name}", advice)
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # It would call a second host.
    import datasets

    with dataset_errors(name, advice):
        return datasets.load_dataset(name, config, split=split, streaming=True)


@contextmanager
def dataset_errors(name: str, advice: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # datasets passes on the errors of many libraries.
        reason = " ".join((str(error) or repr(error)).split())
        raise UserError(f"Could not read the data set {name} ({reason:.300}). {advice}") from None


def download(url: str) -> Path:
    """Fetches a file once. Error pages and short bodies are refused, and never cached."""
    name = Path(urlsplit(url).path).name or "download"
    path = cache_folder("downloads") / digest(url)[:16] / name
    if path.exists():
        return path
    _require_permission(url)
    log.info("Downloading %s", url)
    try:
        with (
            urllib.request.urlopen(url, timeout=DOWNLOAD_SECONDS) as response,
            replacing(path) as temporary,
        ):
            if response.headers.get_content_type() == "text/html" and ".htm" not in name:
                raise OSError("the server sent a web page, not the file")
            with temporary.open("wb") as file:
                shutil.copyfileobj(response, file)
            promised, received = response.headers["Content-Length"], temporary.stat().st_size
            if promised is not None and int(promised) != received:
                raise OSError(f"only {received:,} of {int(promised):,} bytes arrived")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(
            f"Could not download {url} ({error}). Fetch it another way, and give the local file "
            "in its place, as in --data FILE."
        ) from None
    return path
