"""CORE's 22 tasks, and the files that they read."""

from lm.evaluation.core.tasks import CoreChoice, CoreExact, CoreSchema, CoreTask, PinnedFile

CORE = "core"  # the aggregate's name, and the folder of its files in a data folder
REPOSITORY = "mosaicml/llm-foundry"
COMMIT = "8c8dd48f72168c5d51e2f7b151595892a8fba43d"
# What `git ls-tree -r COMMIT scripts/eval/local_data` gives for each file, by its folder.
_BLOBS = {
    "commonsense_reasoning": {
        "commonsense_qa": "f1cc16a88b05ab0934aab2ec2d02a6869e6e5520",
        "copa": "b22f96e08ae9d0e97e1ae58f67b6425c77ef200a",
        "openbook_qa": "a8aff255a64cbc72a85252acf00df25a315686c2",
        "piqa": "a9992adfdefde366fe7ccff871f5aa62449a09cf",
    },
    "language_understanding": {
        "bigbench_language_identification": "1f132fbbb12a67ce267b7b92b458175632c265f3",
        "hellaswag": "448321079fdc140bd8566b16b24eda9ceacd3501",
        "lambada_openai": "4da02dd53b9e7385871d06ab855471d77b2f7dda",
        "winograd_wsc": "762fe030ac6938ecba438c47a04057247c6ab891",
        "winogrande": "316e87ae4659f0c402b0f00551fdec83ab0a0986",
    },
    "reading_comprehension": {
        "boolq": "f42083a58713d00ef4600118cfdf79618c269190",
        "coqa": "028bd4e51326cc43f8394987ae47fbb271aeba9d",
        "squad": "dc733b8f58ec666c53fd946198c434b819a00680",
    },
    "symbolic_problem_solving": {
        "agi_eval_lsat_ar": "d663b427ba310d3f877f09a6830198ca7c856189",
        "bigbench_cs_algorithms": "7ecee0f270f3de8b6558da14ae02181f3d950a40",
        "bigbench_dyck_languages": "27a4ac2b3b18716add92f4ecd62475c4f8d77768",
        "bigbench_operators": "a982dc4f962725c9dc4abb07d3cc333c99959290",
        "bigbench_repeat_copy_logic": "86621f10e7124ed6f3a61fb91493c1256c008f60",
    },
    "world_knowledge": {
        "arc_challenge": "ce66b8dcfb4bac892a404a0dda8b4e8ed0f84b89",
        "arc_easy": "b5fd1bf87a24246a6be67230b721541688f5c349",
        "bigbench_qa_wikidata": "5e1be72797ba082fd4f6efa42f7d759d2d23339a",
        "jeopardy_all": "2f771918dbc8b68550df204171b14d2648b5d494",
    },
}
_FILES = {
    name: PinnedFile(f"{folder}/{name}.jsonl", blob)
    for folder, blobs in _BLOBS.items()
    for name, blob in blobs.items()
}
_ANSWER = "\nAnswer: "

_ALL: tuple[CoreTask, ...] = (
    CoreChoice(
        "core/hellaswag_zeroshot",
        _FILES["hellaswag"],
        "HellaSwag",
        "What happens next",
        default_shots=0,
        chance=25,
    ),
    CoreChoice(
        "core/hellaswag",
        _FILES["hellaswag"],
        "HellaSwag",
        "What happens next",
        default_shots=10,
        chance=25,
    ),
    CoreExact(
        "core/jeopardy",
        _FILES["jeopardy_all"],
        "Jeopardy",
        "Quiz questions",
        default_shots=10,
        delimiter=_ANSWER,
    ),
    CoreExact(
        "core/bigbench_qa_wikidata",
        _FILES["bigbench_qa_wikidata"],
        "BIG-bench",
        "Facts from Wikidata",
        default_shots=10,
    ),
    CoreChoice(
        "core/arc_easy",
        _FILES["arc_easy"],
        "ARC-Easy",
        "School science",
        default_shots=10,
        chance=25,
        delimiter=_ANSWER,
    ),
    CoreChoice(
        "core/arc_challenge",
        _FILES["arc_challenge"],
        "ARC-Challenge",
        "Harder school science",
        default_shots=10,
        chance=25,
        delimiter=_ANSWER,
    ),
    CoreChoice("core/copa", _FILES["copa"], "COPA", "Cause and effect", default_shots=0, chance=50),
    CoreChoice(
        "core/commonsense_qa",
        _FILES["commonsense_qa"],
        "CommonsenseQA",
        "Everyday knowledge",
        default_shots=10,
        chance=20,
        revised_chance=40.3,
    ),
    CoreChoice(
        "core/piqa",
        _FILES["piqa"],
        "PIQA",
        "Physical common sense",
        default_shots=10,
        chance=50,
        delimiter=_ANSWER,
    ),
    CoreChoice(
        "core/openbook_qa",
        _FILES["openbook_qa"],
        "OpenBookQA",
        "Elementary science",
        default_shots=0,
        chance=25,
    ),
    CoreExact(
        "core/lambada_openai",
        _FILES["lambada_openai"],
        "LAMBADA",
        "Predicting the last word",
        default_shots=0,
    ),
    CoreSchema(
        "core/winograd",
        _FILES["winograd_wsc"],
        "Winograd schemas",
        "Resolving pronouns",
        default_shots=0,
        chance=50,
    ),
    CoreSchema(
        "core/winogrande",
        _FILES["winogrande"],
        "WinoGrande",
        "Resolving references",
        default_shots=0,
        chance=50,
    ),
    CoreExact(
        "core/bigbench_dyck_languages",
        _FILES["bigbench_dyck_languages"],
        "BIG-bench",
        "Closing brackets",
        default_shots=10,
    ),
    CoreChoice(
        "core/agi_eval_lsat_ar",
        _FILES["agi_eval_lsat_ar"],
        "AGIEval LSAT",
        "Logic puzzles",
        default_shots=3,
        chance=20,
        revised_chance=25,
    ),
    CoreExact(
        "core/bigbench_cs_algorithms",
        _FILES["bigbench_cs_algorithms"],
        "BIG-bench",
        "Simple algorithms",
        default_shots=10,
    ),
    CoreExact(
        "core/bigbench_operators",
        _FILES["bigbench_operators"],
        "BIG-bench",
        "Applying a definition",
        default_shots=10,
    ),
    CoreExact(
        "core/bigbench_repeat_copy_logic",
        _FILES["bigbench_repeat_copy_logic"],
        "BIG-bench",
        "Repeating as told",
        default_shots=10,
    ),
    CoreExact("core/squad", _FILES["squad"], "SQuAD", "Reading comprehension", default_shots=10),
    CoreExact("core/coqa", _FILES["coqa"], "CoQA", "Reading, in a conversation", default_shots=0),
    CoreChoice(
        "core/boolq",
        _FILES["boolq"],
        "BoolQ",
        "Yes or no, from a passage",
        default_shots=10,
        chance=62,
        delimiter=_ANSWER,
    ),
    CoreChoice(
        "core/bigbench_language_identification",
        _FILES["bigbench_language_identification"],
        "BIG-bench",
        "Naming the language",
        default_shots=10,
        chance=9.1,
        revised_chance=25,
    ),
)
CORE_TASKS = {task.name: task for task in _ALL}
