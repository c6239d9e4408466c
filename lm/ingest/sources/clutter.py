"""Files and folders that lie among text but are not the user's writing, each with its reason."""

import re
from collections.abc import Collection

from lm.locks import LOCK_FILE
from lm.tokenizer.base import FILE_NAME as TOKENIZER_FILE

SECRETS = "files of keys and passwords"
OUR_FOLDERS = "runs, stores and results"
CACHES = "caches"
_PACKAGES = "installed packages and virtual environments"
_MODELS = "exported models"

_FOLDER_NAMES = {
    "node_modules": _PACKAGES,
    "bower_components": _PACKAGES,
    "site-packages": _PACKAGES,
    "dist-packages": _PACKAGES,
    "__pypackages__": _PACKAGES,
    "__pycache__": CACHES,
}
# A folder is known by holding all of these, whatever it is called.
_FOLDER_CONTENTS = {
    (LOCK_FILE,): OUR_FOLDERS,  # Training on a folder that holds its run must not change its text.
    (TOKENIZER_FILE,): OUR_FOLDERS,
    ("pyvenv.cfg",): _PACKAGES,
    ("conda-meta",): _PACKAGES,
    ("CACHEDIR.TAG",): CACHES,
    ("config.json", "model.safetensors"): _MODELS,
    ("config.json", "model.safetensors.index.json"): _MODELS,
    ("adapter_config.json", "adapter_model.safetensors"): _MODELS,
}
TELLING_NAMES = frozenset(name for names in _FOLDER_CONTENTS for name in names)

_SECRET_NAME = re.compile(
    r"""(?ix) (
        id_(rsa|dsa|ecdsa|ed25519)([_-][\w-]*)?(\.pub)? | ssh_host_\w+_key
        | .*\.(pem|ppk|p8|p12|pfx|jks|keystore|keytab|kdbx|ovpn|key|env|tfvars|tfstate|kubeconfig)
        | .*\.env\.(local|dev|development|prod|production|staging|test)
        | (.*[._-])?(credentials?|secrets?|passwords)\.(csv|json|ya?ml|toml|ini|cfg|conf|properties)
        | (client[_-]secret|service[_-]?account).*\.json | (.*_)?(accesskeys|credentials)\.csv
        | credentials | kubeconfig | htpasswd | _?netrc | pgpass(\.conf)? | (kaggle|token)\.json
    ) (\.(bak|backup|old|orig|gz|zst|xz|bz2))* """
)
_USUAL_TEXT = (".txt", ".md", ".html", ".jsonl", ".py")  # Nothing above ends so.
_LISTS_OF_PASSWORDS = {"passwords.txt", "password.txt", "secrets.txt", "credentials.txt"}
_LOCK_FILES = (".lock", "-lock.yaml", "-lock.json", "go.sum")

_STARTS = {
    SECRETS: rb"""
        \s*(-----BEGIN\ [A-Z0-9 ]*PRIVATE\ KEY[A-Z ]*-----\r?\n([\w-]+:\ .*\n)*[\w+/=\s]+
            -----END\ [A-Z0-9 ]+-----\s*(\Z|-----BEGIN)
        | PuTTY-User-Key-File-\d | (\#.*\n)*AGE-SECRET-KEY-1
        | \{\s*"type":\s*"(service_account|authorized_user)",
        | \[[\w -]+\]\s*aws_(access_key_id|secret_access_key)\s*=)""",
    "lm's own reports and pages": rb"""
        <!doctype\ html>\s*<html\ lang="en">\s*<head>\s*<meta\ charset="utf-8">\s*
        <meta\ name="generator"\ content="lm\b""",
    "plots": rb"<\?xml(?s:.{0,1000}?)<dc:title>Matplotlib\ v",
    _MODELS: rb"""
        ---\s+library_name:\ \w+\s+pipeline_tag:(?s:.{0,600}?)can\ repeat\ what\ it\ was\ trained
        | \{\s*"version":\s*"1\.0",\s*"truncation": | HloModule\ \w+,""",
}
_ANY_START = re.compile(b"|".join(_STARTS.values()), re.VERBOSE)


def folder_reason(name: str, holds: Collection[str]) -> str | None:
    """Why a folder is left out, if it is. It `holds` these of the `TELLING_NAMES`."""
    for names, reason in _FOLDER_CONTENTS.items():
        if all(each in holds for each in names):
            return reason
    return _PACKAGES if name.endswith((".egg-info", ".dist-info")) else _FOLDER_NAMES.get(name)


def name_reason(name: str) -> str | None:
    """Why a file of this name is left out, if it is."""
    if name.endswith(_USUAL_TEXT):
        return SECRETS if name.lower() in _LISTS_OF_PASSWORDS else None
    if name.endswith(_LOCK_FILES):
        return "lock files of packages"
    return SECRETS if _SECRET_NAME.fullmatch(name) else None


def content_reason(start: bytes) -> str | None:
    """Why a file that starts with these bytes is left out, if it is."""
    if not _ANY_START.match(start):
        return None
    return next(why for why, pattern in _STARTS.items() if re.match(pattern, start, re.VERBOSE))
