"""Version 1 of each stored format, spelled out by hand. Later releases must still open these."""

import base64
import hashlib
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

import lm
from lm.config.model import ModelConfig
from lm.data.store.manifest import open_store
from lm.evaluation.folder import ResultsFolder
from lm.reports.evaluation import write_reports
from tests import reference
from tests.helpers import ids_of, read_rows, write, write_rows

TOKENIZER = {
    "kind": "char",
    "pattern": "(?s).",
    "end_of_text": 2,
    "special": [2],
    "tokens": [base64.b64encode(token).decode() for token in (b"a", b"b", b"<|endoftext|>")],
}
IDS = np.array([2, *[0, 1, 1] * 13], "<u2")
FINGERPRINT = hashlib.sha256(IDS.astype("<u4").tobytes()).hexdigest()
MODEL = {"layers": 1, "width": 4, "heads": 2, "hidden": 6, "context": 8, "vocab_size": 3}
MODERN = {"positions": "rotary", "norm": "rms", "qk_norm": True, "activation": "swiglu"}
MODERN |= {"bias": False, "tied_head": False}


def write_version_1(path, record):
    write(path, json.dumps({"format_version": 1, **record}))


def write_store():
    write_version_1("store/lm-tokenizer.json", TOKENIZER)
    write("store/a.tokens", IDS.tobytes())
    span = {"file": "a.tokens", "dtype": "<u2"}
    checksum = hashlib.sha256(IDS.tobytes()).hexdigest()
    manifest = {
        "key": "k",
        "fingerprint": FINGERPRINT,
        "tokenizer": hashlib.sha256(json.dumps(TOKENIZER, sort_keys=True).encode()).hexdigest(),
        "summary": {"files": 1, "documents": 1, "duplicates": 0, "skipped": {}},
        "files": {"a.tokens": {"bytes": 80, "modified": 0, "sha256": checksum}},
        "train": [span | {"offset": 0, "tokens": 36}],
        "validation": [span | {"offset": 72, "tokens": 4}],
    }
    write_version_1("store/lm-store.json", manifest)


def test_a_store():
    write_store()
    store = open_store(Path("store"))
    assert ids_of(store.train) + ids_of(store.validation) == IDS.tolist()
    assert store.tokenizer.encode("ba") == [1, 0]


@pytest.mark.parametrize("modern", [False, True])
@pytest.mark.slow
def test_a_run_opens_and_resumes(modern):
    kernels = {f"attention.{name}": (4, 4) for name in ("query", "key", "value", "output")}
    kernels |= {"feed_forward.up": (4, 6), "feed_forward.down": (6, 4)}
    kernels |= {"feed_forward.gate": (4, 6)} if modern else {}
    norms = ["final_norm", "blocks.0.attention_norm", "blocks.0.feed_forward_norm"]
    shapes = {"tokens.embedding": (3, 4)} | {f"{name}.scale": (4,) for name in norms}
    shapes |= {f"blocks.0.{name}.kernel": shape for name, shape in kernels.items()}
    if modern:
        shapes |= {f"blocks.0.attention.{name}_norm.scale": (2,) for name in ("query", "key")}
        shapes["head.embedding"] = (3, 4)
    else:
        shapes |= {f"blocks.0.{name}.bias": shape[1:] for name, shape in kernels.items()}
        shapes |= {"positions.embedding": (8, 4)} | {f"{name}.bias": (4,) for name in norms}
    random = np.random.default_rng(0)
    parameters = {name: random.random(shape, np.float32) for name, shape in shapes.items()}
    optimizer = {"count": np.array(5, np.int32)} | {f"mu.{n}": p for n, p in parameters.items()}
    optimizer |= {f"nu.{n}": p for n, p in parameters.items() if not (modern and "kernel" in n)}

    groups = {"parameters": parameters, "optimizer": optimizer}
    ocp.save_checkpointables(Path("run/checkpoints/5").absolute(), groups)
    described = {
        group: {
            name: {"shape": a.shape, "dtype": a.dtype.name, "crc32": zlib.crc32(a.tobytes())}
            for name, a in arrays.items()
        }
        for group, arrays in groups.items()
    }
    write_version_1("run/checkpoints/5/lm-checkpoint.json", {"arrays": described})
    write_version_1("run/lm-tokenizer.json", TOKENIZER)
    settings = {
        "model": MODEL | (MODERN if modern else {}),
        "data": {"sources": ["store"], "tokenizer": "char"},
        "train": {"steps": 6, "batch_size": 2},
        "optimizer": {"name": "muon" if modern else "adamw"},
    }
    corpus = {"fingerprint": FINGERPRINT, "train_tokens": 36, "validation_tokens": 4}
    write_version_1("run/config.json", settings | {"corpus": corpus})
    write_rows("run/metrics.jsonl", [{"step": 5, "loss": 1.0, "tokens_per_second": 1.0}])

    [score] = lm.load("run").score([("a", "bba")])
    expected = reference.logprobs(ModelConfig(**settings["model"]), parameters, [0, 1, 1, 0])
    assert score.logprob == pytest.approx(expected.sum(), abs=1e-4)
    write_store()
    lm.train(write("empty.toml", ""), overrides=settings, out="run", devices=1)
    assert [row["step"] for row in read_rows("run/metrics.jsonl")] == [5, 6]


def test_results():
    entry = {"format_version": 1, "model": "m", "parameters": 10**6, "task": "nq_open"}
    entry |= {
        "examples": 1,
        "metrics": {"exact_match": 100},
        "intervals": {"exact_match": [21, 100]},
    }
    entry |= {"shortened": {}, "baselines": {}, "by_source": {}, "versus": {}}
    entry["protocol"] = {"shots": 0, "setting": "zero-shot", "data": "d", "demo": False}
    write("out/results.json", json.dumps([entry]))
    prediction = {"row": 0, "prompt": "Q", "generation": "Paris", "reference": ["Paris"], "f1": 1}
    write_rows("out/predictions/m/nq_open.jsonl", [prediction])
    write_reports(ResultsFolder(Path("out")))
    assert "21.00 to 100.00" in Path("out/report.html").read_text("utf-8")
