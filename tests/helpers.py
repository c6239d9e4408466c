"""Small models, corpora and commands that many tests share."""

import json
import os
import random
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

import lm
from lm.config.data import DataConfig
from lm.config.model import ModelConfig
from lm.config.schema import Config
from lm.inference.engine import Engine
from lm.inference.loaded import LoadedModel
from lm.model.parameters import assemble, parameter_shapes
from lm.tokenizer.bpe import byte_tokenizer

ROOT = Path(__file__).parent.parent
NO_LIBTPU = "pip found no libtpu for the compilers' environment"
_SIZE = {"layers": 2, "width": 32, "heads": 4, "context": 64, "vocab_size": 257}
GPT2 = ModelConfig(**_SIZE)
MODERN = ModelConfig(
    **_SIZE,
    kv_heads=2,
    head_size=12,
    hidden=48,
    positions="rotary",
    norm="rms",
    qk_norm=True,
    activation="swiglu",
    bias=False,
    tied_head=False,
    zero_init=True,
)
TRANSLATOR = ModelConfig(
    **_SIZE,
    encoder_layers=3,
    hidden=48,
    positions="sinusoidal",
    scale_embeddings=True,
    norm_position="post",
    activation="relu",
)
_POST_NORM = {"hidden": 48, "norm_position": "post", "activation": "gelu_erf", "head_bias": True}
BERT = ModelConfig(
    **_SIZE | {"vocab_size": 258},  # with [MASK]
    **_POST_NORM,
    family="masked",
    token_types=2,
    input_norm=True,
    head_transform=True,
)
XLNET = ModelConfig(**_SIZE, **_POST_NORM, family="permutation", positions="relative")
LAYOUTS = {"gpt2": GPT2, "modern": MODERN}

# Changes to the tiny preset that make a run take a second or two.
QUICK = {
    "model.layers": 1,
    "model.width": 16,
    "model.heads": 2,
    "model.hidden": 32,
    "model.context": 16,
    "data.tokenizer": "bytes",
    "train.steps": 6,
    "train.batch_size": 4,
}


QUICK_PAIRS = QUICK | {"model.encoder_layers": 1, "model.context": 32, "train.sequence_length": 32}
QUICK_PAIRS |= {"optimizer.warmup_steps": 2}


def random_parameters(config, seed=0):
    """Every parameter is random, so none can be mixed up with another and go unnoticed."""
    generator = np.random.default_rng(seed)
    return {
        name: (name.endswith("scale") + 0.25 * generator.standard_normal(shape)).astype("float32")
        for name, shape in parameter_shapes(config).items()
    }


def make_engine(config=MODERN, parameters=None, tokenizer=None, devices=1):
    decoder = assemble(config, parameters or random_parameters(config))
    return Engine(decoder, tokenizer or byte_tokenizer(), jax.devices()[:devices])


def make_parallel(config, devices=1, ids=257, **layout_changes):
    """The pmap or mesh for a config, on the first few devices."""
    from lm.planning.layout import choose_layout
    from lm.training.compilation.lowering import build_parallel

    layout = choose_layout(config, jax.devices()[:devices], real_ids=ids)
    return build_parallel(config, replace(layout, **layout_changes))


def parallel_step(parallel):
    from lm.training.parallel.base import ParallelStep
    from lm.training.step import train_step

    return ParallelStep(train_step, parallel)


def causal_batch(ids, loss_mask):
    """Each token is a byte."""
    rows, text_bytes = np.arange(len(ids), dtype="i4"), loss_mask.sum(axis=1, dtype="i4")
    arrays = {"inputs": ids[:, :-1], "targets": ids[:, 1:], "loss_mask": loss_mask}
    return arrays | {"text_bytes": text_bytes, "example_index": rows}


def random_run(path, model, tokenizer, **corpus):
    """A run in which every parameter is random."""
    from lm.runs.folder import RunFolder

    run, parameters = RunFolder(Path(path)), random_parameters(model)
    run.create(Config(model=model), tokenizer, corpus)
    save_arrays(run, 1, {"parameters": parameters})
    return parameters


def save_arrays(run, step, groups, keep=2):
    from lm.config.running import CheckpointConfig
    from lm.training.control.saver import Saver

    with Saver(run, CheckpointConfig(keep=keep), None, lambda: None) as saver:
        saver.save(step, jax.tree.map(jax.numpy.asarray, groups))


def train_quickly(out="run", stop_at=None, devices=1, **changes):
    """On corpus.txt. `train__steps=3` stands for `train.steps`."""
    import lm

    overrides = QUICK | {key.replace("__", "."): value for key, value in changes.items()}
    return lm.train(
        data="corpus.txt", out=out, overrides=overrides, stop_at=stop_at, devices=devices
    )


def saved(run):
    from lm.runs.folder import RunFolder

    return RunFolder(Path(run)).load_newest(["parameters", "optimizer"])


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def edit_json(path, key, value):
    """`key` is dotted, as in `starts.0.devices`."""
    record = inner = json.loads(Path(path).read_bytes())
    *outer, last = (int(part) if part.isdecimal() else part for part in key.split("."))
    for part in outer:
        inner = inner[part]
    inner[last] = value
    write(path, json.dumps(record))


def column(run, name):
    return [row.get(name) for row in read_rows(Path(run) / "metrics.jsonl")]


def wait_for_steps(process, run, count):
    metrics, deadline = Path(run, "metrics.jsonl"), time.monotonic() + 240
    while not (metrics.exists() and metrics.read_bytes().count(b"\n") >= count):
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline, "it hangs"
        time.sleep(0.02)


def as_model(name, engine):
    return lm.Model(LoadedModel(name, engine))


def engine_of(model):
    return model._loaded.engine


def uniform_engine(context=64, tokenizer=None):
    """Gives each byte 1/256, and end-of-text nothing."""
    config = GPT2.model_copy(update={"context": context, "tied_head": False})
    parameters = {name: 0 * value for name, value in random_parameters(config).items()}
    parameters["final_norm.bias"][0] = 1
    parameters["head.embedding"][256, 0] = -100
    return make_engine(config, parameters, tokenizer)


def in_order(answers):
    return [answer for _, answer in sorted(answers, key=lambda pair: pair[0])]


def prose(words, seed=0):
    choose = random.Random(seed).choice
    vocabulary = ["the", "cat", "sat", "on", "a", "mat", "and", "dog", "ran", "home.", "then\n"]
    return " ".join(choose(vocabulary) for _ in range(words))


def write_pairs(count, stem="train", seed=0):
    """A toy language pair: each word has its own translation, and their order is reversed."""
    words, draw = {"un": "A", "chat": "CAT", "été": "SUN", "dort": "NAPS"}, random.Random(seed)
    sources = [draw.choices(list(words), k=draw.randint(1, 4)) for _ in range(count)]
    write(f"{stem}.fr", "".join(" ".join(source) + "\n" for source in sources))
    write(f"{stem}.en", "".join(" ".join(map(words.get, s[::-1])) + "\n" for s in sources))
    return f"{stem}.fr", f"{stem}.en"


def reviews(count, seed=0):
    """One word of each text decides its label."""
    draw, words = random.Random(seed), {"großartig": "yum", "bad, sadly": "zzz"}
    labels = draw.choices(list(words), k=count)
    texts = ([words[label], *draw.choices("abcdefg", k=draw.randint(1, 5))] for label in labels)
    return [
        {"review": " ".join(draw.sample(text, len(text))), "mood": label}
        for text, label in zip(texts, labels, strict=True)
    ]


def train_classifier(init, out, rows=None, stop_at=None, **changes):
    import lm

    table = write_rows(Path(out).with_name("reviews.jsonl"), rows or reviews(300))
    overrides = {"data.column": "review", "data.label": "mood", "train.batch_size": 8}
    overrides |= {"optimizer.learning_rate": 3e-3, "train.steps": 4, "optimizer.warmup_steps": 1}
    overrides |= {key.replace("__", "."): value for key, value in changes.items()}
    return lm.train(init=init, data=table, out=out, overrides=overrides, stop_at=stop_at, devices=1)


def write_wordpiece(folder):
    """The files of BERT's tokenizer, with a few words."""
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] the cat sat ##s . [ ] sep cafe yum zzz a b c d e f g"
    write(Path(folder, "vocab.txt"), words.replace(" ", "\n") + "\n")
    write(Path(folder, "config.json"), '{"model_type": "bert"}')
    return Path(folder)


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_rows(path, rows):
    return write(path, "".join(json.dumps(row) + "\n" for row in rows))


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def prepare(*sources, out=None, overwrite=False, **options):
    from lm.data.prepare import prepare_corpus

    config = DataConfig(sources=[str(s) for s in sources], **{"tokenizer": "bytes"} | options)
    return prepare_corpus(config, out and Path(out), overwrite=overwrite)


def ids_of(tokens):
    return tokens.read(0, len(tokens)).tolist()


def texts_of(store, *splits):
    """The documents in some splits of a store, or else in all of it."""
    ids = [i for tokens in splits or (store.train, store.validation) for i in ids_of(tokens)]
    starts = [n for n, i in enumerate(ids) if i == store.tokenizer.end_of_text]
    ends = [*starts[1:], len(ids)]
    return [store.tokenizer.decode(ids[a + 1 : b]) for a, b in zip(starts, ends, strict=True)]


def start(script, *arguments, piped=False, **environment):
    """One of the top-level scripts, or `lm`, in a process of its own."""
    program = ["-m", "lm"] if script == "lm" else [str(ROOT / script)]
    return subprocess.Popen(
        [sys.executable, *program, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"} | environment,
        stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    )


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err


def import_plugin(path):
    """For all later tests, whose suggested commands must not name it as --plugin's would."""
    from lm import registry

    registry.load_plugin(str(path))
    registry._arguments.remove(str(path))


def as_arguments(overrides):
    return [f"{key}={value}" for key, value in overrides.items()]
