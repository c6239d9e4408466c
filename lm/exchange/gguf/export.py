"""Writing the file: in float32 or quantized, whole or not at all, and over no other."""

import glob
import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, LlamaFileType

from lm.data.formats.prompt_template import (
    spaces_only_a_texts_start,
    why_unwritable,
    with_prompt_as_chat_template,
)
from lm.errors import UserError, escape, log, some, suggest
from lm.exchange.gguf.layout import Tensor, add_settings, architecture_for, tensors
from lm.exchange.gguf.vocabulary import add_vocabulary
from lm.exchange.hf.export import fold_embedding_norm
from lm.exchange.hf.keys import embedded_ids
from lm.exchange.models import StoredModel, find_average
from lm.files import replacing, sync, temporaries

FLOAT32 = GGMLQuantizationType.F32
QUANTIZATIONS = {"q8_0": (GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0)}


def export_gguf(name: str | Path, path: Path, quantize: str | None, average: int | None) -> None:
    _check_request(path, quantize)
    write_gguf(find_average(name, average), path, quantize)


def _check_request(path: Path, quantize: str | None) -> None:
    """It also removes the hidden file of an export to there that was killed."""
    if quantize is not None and quantize not in QUANTIZATIONS:
        raise UserError(
            f"There is no quantization {quantize!r}. {suggest(quantize, QUANTIZATIONS)}"
        )
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    for leftover in temporaries(path.parent, glob.escape(path.name)):
        with suppress(OSError):
            leftover.unlink()
    _refuse_if_taken(path)
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"Cannot write {path}: {folder} is no folder that you may write in.")


def _refuse_if_taken(path: Path) -> None:
    if os.path.lexists(path):
        raise UserError(f"{path} exists. Choose a new name, or remove it.")


def write_gguf(model: StoredModel, path: Path, quantize: str | None) -> None:
    """What llama.cpp cannot run is refused before the weights are read."""
    config = model.config
    tokenizer = model.tokenizer
    architecture = architecture_for(config)
    if reason := why_unwritable(tokenizer, model.template):
        raise UserError(reason)
    matrix_type, file_type = QUANTIZATIONS.get(quantize or "", (FLOAT32, LlamaFileType.ALL_F32))
    block, _ = gguf.GGML_QUANT_SIZES[matrix_type]
    hidden = math.ceil(config.hidden_width / block) * block  # Rows must hold whole blocks.
    vocab_size = embedded_ids(config, tokenizer)

    writer = GGUFWriter(None, architecture.name)
    if not re.search("(?i)phi-?3", model.name):  # llama.cpp would look for Phi-3's tokens.
        writer.add_name(escape(model.name))
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_settings(writer, architecture, config, hidden)
    _add_tokenizer(writer, model, vocab_size)
    _add_sampling(writer, model.generation.defaults())

    config, parameters = fold_embedding_norm(config, model.read_parameters())
    if broken := [name for name, value in parameters.items() if not np.isfinite(value).all()]:
        raise UserError(f"{model.name} has NaN or infinite weights, in {broken[0]}.")
    named = dict(tensors(architecture, config, parameters, vocab_size, hidden))
    # llama.cpp's own quantizer leaves vectors and learned positions alone too.
    matrices = [name for name, x in named.items() if x.ndim == 2 and "position" not in name]
    types = {name: matrix_type for name in matrices if named[name].shape[1] % block == 0}
    if len(types) < len(matrices):
        log.info(
            "Note: %s of %d stay in float32, since %s needs rows of a multiple of %d weights.",
            some(len(matrices) - len(types), "tensor"),
            len(matrices),
            quantize,
            block,
        )
    try:
        with replacing(path) as temporary:
            _write(writer, named, types, temporary)
            sync(temporary)
            _refuse_if_taken(path)  # Minutes may have passed since the first look.
    except OSError as error:
        raise UserError(f"Could not write {path}: {error.strerror or error}.") from None
    log.info("Exported as llama.cpp's %s, in %s.", writer.arch, quantize or "float32")


def _add_tokenizer(writer: GGUFWriter, model: StoredModel, vocab_size: int) -> None:
    """A run's prompt may need another chat template in llama.cpp than in Transformers."""
    tokenizer = model.tokenizer
    rewritten = with_prompt_as_chat_template(tokenizer, model.template, for_llama_cpp=True)
    if rewritten.chat_template != tokenizer.chat_template and spaces_only_a_texts_start(tokenizer):
        # No other template suits such a tokenizer in llama.cpp, so `add_vocabulary` refuses all.
        add_vocabulary(writer, tokenizer.with_metadata(chat_template=None), vocab_size)
        writer.add_chat_template(rewritten.chat_template or "")
    else:
        add_vocabulary(writer, tokenizer, vocab_size)


def _add_sampling(writer: GGUFWriter, options: Mapping[str, Any]) -> None:
    """An imported model's own settings, which llama.cpp takes as its defaults."""
    adders: dict[str, Callable[[Any], None]] = {
        "temperature": writer.add_sampling_temp,
        "top_k": writer.add_sampling_top_k,
        "top_p": writer.add_sampling_top_p,
        "min_p": writer.add_sampling_min_p,
        "repetition_penalty": writer.add_sampling_penalty_repeat,
    }
    for name, add in adders.items():
        if name in options:
            add(options[name])
    if "repetition_penalty" in options:
        writer.add_sampling_penalty_last_n(-1)  # the whole context, and not its last 64 tokens


def _write(
    writer: GGUFWriter,
    named: Mapping[str, Tensor],
    types: Mapping[str, GGMLQuantizationType],
    path: Path,
) -> None:
    for name, tensor in named.items():
        kind = types.get(name, FLOAT32)
        size = int(np.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind)))
        writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), size, kind)
    with closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    # The writer would use NumPy's tofile, which can miss a full disk, and never names one.
    with path.open("ab") as file:
        for name, tensor in named.items():
            writer.write_padding(file, file.tell())
            rows = np.ascontiguousarray(tensor, "<f4")
            file.write(gguf.quantize(rows, types.get(name, FLOAT32)).data)
        writer.write_padding(file, file.tell())
