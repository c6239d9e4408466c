"""nanochat's own CORE evaluator on a Transformers model, in float32 on the CPU."""

import json
import random
import runpy
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from bench.workers import serve


def _onednn_linear(weight: Any, bias: Any, x: Any) -> Any:
    """The kernel that `torch.compile` calls. On AMD's cores, the default is half as fast."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class PeerModel:
    """Ids to logits, with oneDNN's matmuls, fused attention and GELU, and no KV cache to fill."""

    def __init__(self, folder: str):
        self._model = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.float32,
            attn_implementation="sdpa",
            activation_function="gelu_pytorch_tanh",
        ).eval()
        self.max_seq_len = self._model.config.n_positions
        for layer in self._model.modules():
            if isinstance(layer, Conv1D | torch.nn.Linear):
                weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
                layer.forward = partial(_onednn_linear, weight.detach().contiguous(), layer.bias)

    def __call__(self, ids: Any) -> Any:
        return self._model(ids, use_cache=False).logits


class PeerTokenizer:
    def __init__(self, folder: str):
        self._tokenizer = AutoTokenizer.from_pretrained(folder)

    def get_bos_token_id(self) -> int:
        return int(self._tokenizer.eos_token_id)

    def __call__(self, texts: list[str], prepend: int) -> list[list[int]]:
        encoded = self._tokenizer.backend_tokenizer.encode_batch(texts, add_special_tokens=False)
        return [[prepend, *each.ids] for each in encoded]


def verdicts(evaluator: str, model: str, tasks: list[dict[str, Any]], rows: int) -> dict[str, Any]:
    """For each task, its seconds and whether each row was right. A task is the peer's own dict.

    The script that shuffles the rows also downloads them, so only that step is repeated here.
    """
    evaluate_example = runpy.run_path(evaluator)["evaluate_example"]
    network, tokenizer = PeerModel(model), PeerTokenizer(model)
    found = {}
    for task in tasks:
        started = time.perf_counter()
        data = [json.loads(line) for line in Path(task["path"]).read_bytes().splitlines()]
        random.Random(1337).shuffle(data)
        data = data[:rows]
        with torch.inference_mode():
            right = [
                evaluate_example(n, network, tokenizer, data, "cpu", task) for n in range(len(data))
            ]
        found[task["label"]] = {"seconds": time.perf_counter() - started, "right": right}
    return found


if __name__ == "__main__":
    serve(verdicts)
