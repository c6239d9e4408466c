import os
import re
import subprocess
import sys
from pathlib import Path

import lm
from tests.helpers import QUICK, ROOT, as_arguments
from tests.network.stand_in import parquet
from tests.scale.corpora import page


def test_the_manuals_recipe_runs_and_its_model_fits_its_machine(remote, bucket, tmp_path):
    recipe = (ROOT / "docs/large-corpora.md").read_text("utf-8").partition("## A recipe")[2]
    preparing, training = re.findall(r"```sh\n(.*?)```", recipe, re.S)[:2]
    preset = re.search(r"lm train (\S+)", training)[1]
    assert lm.plan(preset, hardware="h100x8").fits
    shards = {f"train-0000{n}-of-00002.parquet": parquet([page(n), page(9)]) for n in range(2)}
    remote.push("someone/web", shards)
    smaller = {
        "s3://my-bucket": bucket,
        "make install": ": ",
        ".venv/bin/lm": f"{sys.executable} -m lm",
        "HuggingFaceFW/fineweb:sample-100BT": "someone/web",
        "--tokenizer gpt2": "--tokenizer bytes",
        f"train {preset} train.epochs=1": f"train {' '.join(as_arguments(QUICK))}",
    }
    for machine, script in enumerate([preparing, training]):
        for old, new in smaller.items():
            script = script.replace(old, new)
        (disk := tmp_path / f"machine-{machine}").mkdir()
        environment = os.environ | {"LM_CACHE": str(disk / "cache"), "PYTHONPATH": str(ROOT)}
        done = subprocess.run(
            ["bash", "-ec", script], cwd=disk, env=environment, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()
    assert b"The capital of France is" in done.stdout
    assert list(Path("machine-1/runs").glob("*/checkpoints/6"))
