"""The price of small programs, by arithmetic, and the gate that holds the presets to theirs."""

import json
import re

import pytest

from bench.compiled import MODELLED
from bench.pricing import ATTENTION, COLLECTIVES, KINDS, MATMULS, MEMORY_BOUND, price, price_table
from lm import UserError
from tests.helpers import ROOT

LAUNCH = 0.002  # All times are in milliseconds. In one of those, memory moves 3 GB.
GIGABYTES_3 = "f32[750,1000000]{1,0}"
PARTS = f"""
%negated (p: {GIGABYTES_3}) -> {GIGABYTES_3} {{
  %p = {GIGABYTES_3} parameter(0)
  %between = {GIGABYTES_3} add(%p, %p)
  ROOT %last = {GIGABYTES_3} negate(%between)
}}

%row_moved (q: {GIGABYTES_3}, i: s32[]) -> {GIGABYTES_3} {{
  %q = {GIGABYTES_3} parameter(0)
  %i = s32[] parameter(1)
  %flat = f32[750000000]{{0}} bitcast(%q)
  %row = f32[75000000]{{0}} dynamic-slice(%flat, %i), dynamic_slice_sizes={{75000000}}
  %moved = f32[750000000]{{0}} dynamic-update-slice(%flat, %row, %i)
  ROOT %shaped = {GIGABYTES_3} bitcast(%moved)
}}

%body (r: {GIGABYTES_3}) -> {GIGABYTES_3} {{
  %r = {GIGABYTES_3} parameter(0)
  ROOT %copied = {GIGABYTES_3} copy(%r)
}}

%nothing (s: {GIGABYTES_3}) -> pred[] {{
  %s = {GIGABYTES_3} parameter(0)
  ROOT %true = pred[] constant(true)
}}
"""


def program(*lines):
    given = [
        f"%x = {GIGABYTES_3} parameter(0)",
        "%n = s32[] parameter(1)",
        "%a = bf16[10000,7000]{1,0} parameter(2)",
        "%b = bf16[7000,5000]{1,0} parameter(3)",
        "%v = bf16[7000,1]{1,0} parameter(4)",
        "%heads = bf16[10,1000,35,100]{3,2,1,0} parameter(5)",
    ]
    entry = "".join(f"  {line}\n" for line in (*given, *lines))
    return f"HloModule step\n{PARTS}\nENTRY %main (x: {GIGABYTES_3}) -> f32[] {{\n{entry}}}\n"


def call(results, operands, target, **config):
    return (
        f"%y = ({results}, /*index=1*/s8[3000000000]{{0}}) custom-call({operands}), "
        f'custom_call_target="{target}", backend_config={json.dumps(config)}'
    )


def matmul(result, operands):
    config = {"dot_dimension_numbers": {"lhs_contracting_dimensions": ["1"]}}
    return call(result, operands, "__cublas$lt$matmul", gemm_backend_config=config)


def attention(direction, mask):
    scores = {"dimensions": ["10", "35", "1000", "1000"]}
    config = {"mask_type": mask, "intermediate_tensor_shape": scores}
    target = f"__cudnn$fmhaSoftmax{direction}"
    return call("bf16[10,35,1000,100]", "%heads", target, cudnn_fmha_backend_config=config)


def loop(**config):
    parts = "condition=%nothing, body=%body"
    return f"%y = {GIGABYTES_3} while(%x), {parts}, backend_config={json.dumps(config)}"


CASES = {
    "no kernel": (f"%y = ({GIGABYTES_3}, s32[]) tuple(%x, %n)", MEMORY_BOUND, 0),
    "a cast": ("%y = pred[750,1000000]{1,0} convert(%x)", MEMORY_BOUND, LAUNCH + 1 + 1 / 4),
    "a fusion": (f"%y = {GIGABYTES_3} fusion(%x), calls=%negated", MEMORY_BOUND, LAUNCH + 2),
    "a tenth, in place": (
        f"%y = {GIGABYTES_3} fusion(%x, %n), calls=%row_moved",
        MEMORY_BOUND,
        LAUNCH + 2 / 10,
    ),
    "a loop": (loop(known_trip_count={"n": "16"}), MEMORY_BOUND, 16 * (LAUNCH + 2)),
    "a branch": (
        "%y = f32[] conditional(%n, %x, %x), branch_computations={%nothing, %body}",
        MEMORY_BOUND,
        LAUNCH + 2,
    ),
    # 2 x 10,000 x 7,000 x 5,000 is 700 GFLOP.
    "a matmul": (matmul("bf16[10000,5000]", "%a, %b"), MATMULS, 1),
    "a dot": ("%y = f32[10000,5000] dot(%a, %b), lhs_contracting_dims={1}", MATMULS, 1),
    "a thin matmul": (matmul("bf16[10000,1]", "%a, %v"), MATMULS, LAUNCH + 140_034_000 / 3e9),
    # Each of its matmuls is 2 x 350 million scores x 100, which is 70 GFLOP.
    "attention": (attention("", "NO_MASK"), ATTENTION, 2 * 70 / 350),
    "causal attention": (attention("", "CAUSAL"), ATTENTION, 70 / 350),
    "its gradient": (attention("Backward", "CAUSAL"), ATTENTION, 5 * 35 / 350),
    "an all-reduce": (f"%y = {GIGABYTES_3} all-reduce(%x)", COLLECTIVES, LAUNCH + 2 * 3 / 0.4),
    "a reduce-scatter": ("%y = f32[750,125000] reduce-scatter(%x)", COLLECTIVES, LAUNCH + 3 / 0.4),
    "an all-gather": (
        f"%y = ({GIGABYTES_3}, f32[6000,1000000]) all-gather-start(%x)\n"
        "  %z = f32[6000,1000000] all-gather-done(%y)",
        COLLECTIVES,
        LAUNCH + 8 * 3 / 0.4,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_kernel_has_its_price(case):
    line, kind, milliseconds = CASES[case]
    assert price(program(line)) == pytest.approx(dict.fromkeys(KINDS, 0) | {kind: milliseconds})


def test_kernels_add_up_with_nothing_overlapped():
    lines = [CASES[case][0] for case in ("a matmul", "attention", "a loop", "an all-reduce")]
    assert "| all | 48.4 | 1.0 | 0.4 | 32.0 | 15.0 |" in price_table(
        {"all": price(program(*lines))}
    )


@pytest.mark.parametrize(
    ("hlo", "reason"),
    [
        ("module @jit_step {\n}", "not a compiled program"),
        (program(loop()), "unknown length"),
        (program(matmul("f32[750,750]", "%x, %x")), "matmul in f32"),
    ],
    ids=["text", "loop", "float32"],
)
def test_what_has_no_price_is_refused(hlo, reason):
    with pytest.raises(UserError, match=reason):
        price(hlo)


def stated_price(preset):
    manual = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    [figure] = re.findall(rf"\| `{preset}` \| ([\d.]+) \|", manual.split("The modelled step")[-1])
    return float(figure)


def check_price(preset, hlo):
    """`make test-compile`'s gate. It holds both ways, or a gain would hide the next loss."""
    found, stated = sum(price(hlo).values()), stated_price(preset)
    assert found == pytest.approx(stated, rel=0.009), (
        f"{preset}'s step is modelled at {found:.1f} ms, and the manual says {stated}. If that is "
        "meant, put the table from `python -m bench modelled` into docs/performance.md."
    )


@pytest.mark.parametrize("preset", MODELLED)
def test_the_gate_fails_when_a_presets_price_moves(preset):
    def step(share):  # Its one kernel writes for that share of the stated time.
        return program(f"%y = pred[{round(share * stated_price(preset) * 3e9)}] broadcast(%n)")

    check_price(preset, step(1))
    for share in (1.02, 1.01, 0.99):
        with pytest.raises(AssertionError, match="the manual says"):
            check_price(preset, step(share))
