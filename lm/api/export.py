"""`lm.export`."""

from pathlib import Path

from lm.config.addresses import local_output
from lm.errors import UserError
from lm.exchange.gguf.export import export_gguf
from lm.exchange.hf.export import export_folder
from lm.exchange.peft import export_adapter
from lm.reports.card import adapter_card, card_writer


def export(
    model: str | Path,
    folder: str | Path,
    *,
    results: str | Path | None = None,
    quantize: str | None = None,
    adapter: bool = False,
    average: int | None = None,
) -> Path:
    """Writes any MODEL as a folder that stock Transformers opens, and checks it by reading it back.

    The model card gives the scores of these very weights from `results`, a folder that
    `lm.evaluate` wrote: by default `results`, if there is one.

    If `folder` ends in `.gguf`, it is one file for llama.cpp instead, with no card. That is in
    float32, or with `quantize="q8_0"`, in about a quarter of the size.

    A LoRA run is merged into a plain model. With `adapter`, its adapters are written for PEFT.

    With `average`, the weights are the mean of that many of a run's last checkpoints.
    """
    destination = local_output(folder, "An export")
    is_gguf = destination.name.lower().endswith(".gguf")
    if adapter:
        if is_gguf or quantize is not None or results is not None:
            raise UserError(
                "--adapter writes a folder for PEFT, and takes no --quantize or --results."
            )
        export_adapter(model, destination, adapter_card, average)
    elif is_gguf:
        if results is not None:
            raise UserError("--results is for the model card, which a GGUF file does not have.")
        quantize = None if quantize is None else str(quantize).lower()
        export_gguf(model, destination, quantize, average)
    elif quantize is not None:
        raise UserError(f"--quantize needs a file name that ends in .gguf, not {destination}.")
    else:
        export_folder(model, destination, card_writer(results), average)
    return destination
