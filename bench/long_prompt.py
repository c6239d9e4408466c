"""How the memory and time of `lm sample` grow with the prompt."""

from bench.contest import spread, table
from bench.quantization import sample_text
from bench.workbench import Workbench
from lm.exchange.hf.weight_files import download_weights
from lm.exchange.models import find_model

MODEL = "HuggingFaceTB/SmolLM2-135M"
LENGTHS = (800, 4000, 8000)


def long_prompt(bench: Workbench, rounds: int) -> str:
    download_weights(MODEL)
    tokenizer = find_model(MODEL).tokenizer
    ids = tokenizer.encode(sample_text(bench))
    rows = []
    for length in LENGTHS:
        arguments = MODEL, tokenizer.decode(ids[:length]), "--max-tokens", 20, "--temperature", 0
        laps = [bench.lm("sample", *arguments, cold=True) for _ in range(rounds)]
        peak = max(lap.peak_bytes for lap in laps) / 1e9
        rows.append([f"{length:,}", spread(lap.seconds for lap in laps), f"{peak:.2f}"])
    return table(["Tokens in the prompt", "Seconds", "Peak GB"], rows)
