"""Counts the conditions that ask what kind of model or example this is, outside their owners.

Each kind has an owner, which holds all that is its own. Other code takes a description from the
owner, or keeps one table by kind. Give --list to see the conditions.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

LIMIT = 40  # There must be fewer.
PACKAGE = Path(__file__).parent.parent / "lm"

OWNERS = (
    "objectives/",
    "data/formats/",
    "exchange/hf/families/",
    "config/kinds.py",
    "config/model.py",
    "upgrades.py",
)
# Attributes and variables that tell the kinds apart.
TELLING = {
    *("family", "is_causal", "encoder_layers", "for_encoder", "two_sided", "translates"),
    *("labels", "label", "known_labels", "is_labelled", "lm_head", "predicts_tokens"),
    *("marks", "template", "source_template", "has_examples", "has_pairs"),
    *("keeps_texts_whole", "is_packed"),
}
OF_A_MODEL = {"family", "is_causal", "encoder_layers", "lm_head", "predicts_tokens"}
# These are objects with methods, so only comparing one asks about its kind.
COMPARED = {"objective", "architecture", "model_type", "example_format", "contents", "use"}
KIND_FUNCTIONS = {"kind_of", "pretrained_kind", "architecture_of", "family_of"}
KIND_CLASSES = {
    *("EncoderDecoder", "TranslationMaps", "Packed", "LabelledRows", "Labelled", "Windows"),
    *("Text", "Answers", "Pairs", "Labels", "Causal", "Seq2Seq", "Masked", "Permutation"),
    *("Classify", "RecordFormat", "Prompted"),
}


def conditions(tree: ast.AST) -> Iterator[ast.expr]:
    """Every expression that is taken as true or false."""
    for node in ast.walk(tree):
        if isinstance(node, ast.If | ast.IfExp | ast.While):
            yield node.test
        elif isinstance(node, ast.comprehension):
            yield from node.ifs
        elif isinstance(node, ast.Match):
            yield ast.Compare(node.subject, [], [], lineno=node.lineno)
        elif isinstance(node, ast.BoolOp):
            yield from node.values[:-1]  # The last of `a or b` may be only a default.
            if isinstance(node.op, ast.And):
                yield node.values[-1]
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            yield node.operand
        elif isinstance(node, ast.Compare):
            yield node
        elif isinstance(node, ast.Call) and _name(node.func) == "bool":
            yield from node.args
        elif isinstance(node, ast.Call) and _name(node.func) == "isinstance":
            yield node


def asks(condition: ast.expr) -> bool:
    if isinstance(condition, ast.BoolOp):
        return any(map(asks, condition.values))
    if isinstance(condition, ast.NamedExpr):
        return asks(condition.value)
    if isinstance(condition, ast.Compare):
        sides = [condition.left, *condition.comparators]
        if any(_name(side) in COMPARED | KIND_FUNCTIONS for side in sides):
            return True
        if any(_name(side) in OF_A_MODEL for side in sides):
            return True
        # `marks == ANSWER` compares data. Only a constant makes it a question of kind.
        has_constant = any(isinstance(side, ast.Constant | ast.Tuple) for side in sides)
        return has_constant and any(map(asks, sides))
    if isinstance(condition, ast.Tuple):
        return any(map(asks, condition.elts))
    if isinstance(condition, ast.Call) and _name(condition) == "get" and condition.args:
        key = condition.args[0]  # of flat settings, such as "data.label"
        return isinstance(key, ast.Constant) and str(key.value).partition(".")[2] in TELLING
    if isinstance(condition, ast.Call) and _name(condition.func) == "isinstance":
        return any(_name(node) in KIND_CLASSES for node in ast.walk(condition.args[1]))
    return not isinstance(condition, ast.Call) and _name(condition) in TELLING


def _name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Call):
        return _name(node.func)
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else None


def find(package: Path) -> list[str]:
    """One entry for each line that has such a condition."""
    found = []
    for path in sorted(package.rglob("*.py")):
        if path.relative_to(package).as_posix().startswith(OWNERS):
            continue
        source = path.read_text("utf-8")
        lines = {each.lineno for each in conditions(ast.parse(source)) if asks(each)}
        for line in sorted(lines):
            text = source.splitlines()[line - 1].strip()
            found.append(f"{path.relative_to(package.parent)}:{line}: {text}")
    return found


if __name__ == "__main__":
    entries = find(PACKAGE)
    is_too_many = len(entries) >= LIMIT
    if is_too_many or "--list" in sys.argv:
        print(*entries, sep="\n")
    print(f"{len(entries)} conditions outside their owners ask about the family.")
    if is_too_many:
        sys.exit(f"There must be fewer than {LIMIT}. docs/architecture.md names the owners.")
