"""`lm.export`."""

from pathlib import Path

from lm.errors import UserError, log
from lm.evaluation.folder import ResultsFolder
from lm.evaluation.results import Result
from lm.exchange.gguf.export import check_request, write_gguf
from lm.exchange.hf.export import appearing_whole, check_destination, exportable_as, write_export
from lm.exchange.models import find_base, find_model, find_run
from lm.exchange.peft import write_adapter
from lm.inference.engine import fingerprints
from lm.reports.card import model_card


def export(
    model: str | Path,
    folder: str | Path,
    *,
    results: str | Path | None = None,
    quantize: str | None = None,
    adapter: bool = False,
) -> Path:
    """Writes any MODEL as a folder that stock Transformers opens, and checks it by reading it back.

    The model card gives the scores of these very weights from `results`, a folder that
    `lm.evaluate` wrote: by default `results`, if there is one.

    If `folder` ends in `.gguf`, it is one file for llama.cpp instead, with no card. That is in
    float32, or with `quantize="q8_0"`, in about a quarter of the size.

    A LoRA run is merged into a plain model. With `adapter`, its adapters are written for PEFT.
    """
    destination = Path(folder).expanduser()
    is_gguf = destination.name.lower().endswith(".gguf")
    if adapter:
        if is_gguf or quantize is not None or results is not None:
            raise UserError("--adapter writes a folder for PEFT, and takes no other option.")
        _export_adapter(model, destination)
    elif is_gguf:
        if results is not None:
            raise UserError("--results is for the model card, which a GGUF file does not have.")
        _export_gguf(model, destination, None if quantize is None else str(quantize).lower())
    elif quantize is not None:
        raise UserError(f"--quantize needs a file name that ends in .gguf, not {destination}.")
    else:
        _export_folder(model, destination, results)
    return destination


def _export_adapter(model: str | Path, destination: Path) -> None:
    check_destination(destination)
    run, step = find_run(model) or (None, None)
    if run is None or run.record().base is None:
        raise UserError(f"{model} was not trained with lora.rank, so it has no adapter.")
    stored, base = find_model(model), find_base(run)
    if stored.config.labels or not stored.config.is_causal:
        raise UserError("--adapter is for models that write text. Leave it out, to merge this one.")
    name = base.locate()[0]
    step, adapters = run.load_parameters(step)
    with appearing_whole(destination, model_card(stored, step, [], adapter=True)) as folder:
        write_adapter(stored, run.config(), adapters, name, folder)
    if base.run:
        log.info("Note: PEFT must load this onto an export of %s.", base.run.path)


def _export_gguf(model: str | Path, path: Path, quantize: str | None) -> None:
    check_request(path, quantize)
    write_gguf(find_model(model), path, quantize)


def _export_folder(model: str | Path, destination: Path, results: str | Path | None) -> None:
    check_destination(destination)
    stored = find_model(model)
    architecture = exportable_as(stored.config, stored.tokenizer)
    try:
        entries = ResultsFolder(Path(results or "results").expanduser()).read()
    except (UserError, OSError):
        if results is not None:
            raise
        entries = []

    step, parameters = stored.read(None)
    hashes = fingerprints(stored.config, parameters, stored.tokenizer) if entries else {}
    ours = [fingerprint[:16] for fingerprint in hashes.values()]
    scores: list[Result] = [
        entry | {"versus": {}}
        for entry in entries
        if entry["protocol"].get("model_fingerprint") in ours and not entry["protocol"]["demo"]
    ]
    if results is not None and not scores:
        raise UserError(f"{results} has no scores of these weights, other than a demo's.")
    card = model_card(stored, step, scores)
    write_export(stored, parameters, card, destination)
    kind = architecture.class_for(stored.config)
    log.info("Exported as %s, and read back with the same logits.", kind)
