"""Documents that are wrongly masked or left out as secrets, and planted keys that are found.

    python -m bench.secrets SOURCE... [--template TEMPLATE]

Each SOURCE is read as `lm prepare` reads it, and Python's standard library is added. Every masked
stretch is printed, to be read, so give no source that holds a real key.
"""

import base64
import random
import string
import sysconfig
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import typer

from lm.config.data import DataConfig
from lm.data.formats.text import Text
from lm.ingest.readers import secrets
from lm.ingest.sources import clutter, cutting
from lm.ingest.sources.files import Files
from lm.ingest.summary import Tally

PIECE = 5000  # characters, as in bench.prepare's small files
TRIALS = 1000  # planted secrets of each kind
ALPHANUMERIC = string.ascii_letters + string.digits


def fake_secrets(generator: random.Random) -> dict[str, tuple[str, str]]:
    """For each kind, a random secret, and the words around it with {} in its place."""

    def some(count: int, letters: str = ALPHANUMERIC) -> str:
        return "".join(generator.choices(letters, k=count))

    url_safe = ALPHANUMERIC + "-_"
    capitals = string.ascii_uppercase + "234567"
    # These are written in two parts, so that no scanner takes this file for a key.
    begin = "-----BEGIN OPENSSH PRIVATE" + " KEY-----"
    end = "-----END OPENSSH PRIVATE" + " KEY-----"
    body = base64.encodebytes(generator.randbytes(1200)).decode()
    prefixed = {
        "OpenAI": "sk-" + some(48),
        "OpenAI project": "sk-proj-" + some(156, url_safe),
        "Anthropic": "sk-ant-api03-" + some(95, url_safe),
        "GitHub": "ghp_" + some(36),
        "GitHub fine-grained": f"github_pat_{some(22)}_{some(59)}",
        "GitLab": "glpat-" + some(20, url_safe),
        "Hugging Face": "hf_" + some(34, string.ascii_letters),
        "AWS id": "AKIA" + some(16, capitals),
        "Google": "AIza" + some(35, url_safe),
        "Slack": f"xoxb-{some(12, string.digits)}-{some(13, string.digits)}-{some(24)}",
        "Stripe": "sk_live_" + some(24),
        "JSON Web Token": f"eyJ{some(33, url_safe)}.eyJ{some(90, url_safe)}.{some(43, url_safe)}",
        "private key": f"{begin}\n{body}{end}",
    }
    return {kind: (secret, "{}") for kind, secret in prefixed.items()} | {
        "AWS secret": (some(40, ALPHANUMERIC + "+/"), "aws_secret_access_key = {}"),
        "hexadecimal key": (generator.randbytes(20).hex(), "WANDB_API_KEY={}"),
        "UUID as a token": (str(uuid.UUID(bytes=generator.randbytes(16))), '"token": "{}",'),
        "key in a sentence": (some(32), "My API key is {}."),
        "bearer token": (some(40), "Authorization: Bearer {}"),
        "password": (some(11) + some(1, string.digits), "password: {}"),
        "password in a URL": (some(12), "postgres://app:{}@db.example.org/shop"),
    }


def texts_in(files: Files, config: DataConfig, left_out: list[str]) -> Iterator[tuple[str, str]]:
    """Each document's place and its text before masking."""
    tally = Tally(skip_broken=True)
    list(files.walk(tally))
    for part in files.parts(Text(config), tally):
        for document in part():
            found = cutting.split(
                document.pieces, cutting.marker_lines, cutting.LONGEST_MARKER_LINE, tally
            )
            for text in found:
                whole = text if isinstance(text, str) else "".join(text())
                if whole:
                    yield document.place, whole
    if entry := tally.summary.skipped.get(clutter.SECRETS):
        left_out += entry.places


def standard_library() -> Files:
    """Its tests are left out, since some are in broken encodings on purpose."""
    root = Path(sysconfig.get_path("stdlib"))
    apart = {"site-packages", "test", "idle_test"}
    paths = [path for path in root.rglob("*.py") if apart.isdisjoint(path.relative_to(root).parts)]
    return Files(sorted(map(str, paths)), glob_base=str(root))


def main(sources: list[Path], template: str | None = None) -> None:
    corpora = {path.name: Files([str(path)]) for path in sources}
    rows = []
    hosts = []  # the texts in which secrets will be planted
    for name, files in (corpora | {"Python's library": standard_library()}).items():
        left_out: list[str] = []
        count = masked = size = 0
        seconds = 0.0
        for place, text in texts_in(files, DataConfig(template=template), left_out):
            spans = secrets.find(text)
            for start, end in spans:
                print(f"{place}: {text[max(0, start - 40) : start]!r} {text[start:end]!r:.80}")
            pieces = [text[n : n + PIECE] for n in range(0, len(text), PIECE)]
            started = time.process_time()
            for piece in pieces:
                secrets.find(piece)
            seconds += time.process_time() - started
            count += 1
            size += len(text.encode())
            if spans:
                masked += 1
            hosts += pieces[:1]
        for place in left_out:
            print(f"{place}: left out")
        share = (masked + len(left_out)) / (count + len(left_out))
        rows.append(
            f"| {name} | {count:,} | {size / 1e6:.1f} | {masked} | {len(left_out)} | {share:.2%} | "
            f"{1e9 * seconds / size:.1f} |"
        )
    print("\n| Corpus | Documents | MB | Masked | Left out | Share | CPU, ms a MB |")
    print("|---|---|---|---|---|---|---|", *rows, sep="\n")
    report_planted(hosts)


def report_planted(hosts: list[str]) -> None:
    """Plants secrets of each kind in the texts, and prints the share that are masked whole."""
    generator = random.Random(0)
    found = dict.fromkeys(fake_secrets(generator), 0)
    for _ in range(TRIALS):
        for kind, (secret, around) in fake_secrets(generator).items():
            host = generator.choice(hosts)
            at = host.rfind(" ", 0, generator.randint(0, len(host))) + 1
            text = f"{host[:at]}{around.format(secret)} {host[at:]}"
            start = at + around.index("{}")
            end = start + len(secret)
            if any(first <= start and end <= last for first, last in secrets.find(text)):
                found[kind] += 1
    print("\n| Planted | Masked whole |\n|---|---|")
    for kind, count in found.items():
        print(f"| {kind} | {count / TRIALS:.1%} |")


if __name__ == "__main__":
    typer.run(main)
