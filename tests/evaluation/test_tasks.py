import pytest

from lm.errors import UserError
from lm.evaluation.prompts import Prompter
from lm.evaluation.task import Case, TaskOptions
from lm.evaluation.tasks import BUILT_IN
from lm.inference.requests import Generation, Sampling, Score
from lm.ingest.readers.rows import Row
from lm.tokenizer.bpe import byte_tokenizer

STORY = {
    "story": "Once.",
    "source": "s",
    "questions": {"input_text": ["Who?", "Why?", "How?"]},
    "answers": {"input_text": ["me", "so", "well"]},
    "additional_answers": {"0": {"input_text": ["I", "thus", "fine"]}},
}
PAIR = {"translation": {"fr": "oui", "en": "yes"}}
ARC = {
    "question": "Q?",
    "choices": {"text": ["x" * 12, "y" * 30], "label": ["1", "2"]},
    "answerKey": "2",
}


def case(name, values, shots=(), **options):
    examples = [BUILT_IN[name].parse(Row(row, "here")) for row in (values, *shots)]
    return Case(0, examples[0], examples[1:], TaskOptions(**options))


def ask(name, values, context=1024, **options):
    return BUILT_IN[name].ask(case(name, values, **options), Prompter(byte_tokenizer(), context))


def scored(query):
    return query.prompt, bytes(query.request.tokens[-query.request.scored :]).decode()


def test_coqa_drops_the_oldest_turns_and_then_the_storys_end():
    last = ask("coqa", STORY)[2]
    assert last.prompt == "Once.\n\nQ: Who?\nA: me\n\nQ: Why?\nA: so\n\nQ: How?\nA:"
    assert (last.request.max_tokens, last.request.stop, last.shortened) == (32, ("\n",), set())
    assert ask("coqa", STORY, context=64)[2].prompt == "Once.\n\nQ: Why?\nA: so\n\nQ: How?\nA:"
    shortest = ask("coqa", STORY, context=28)[2]
    assert shortest.prompt == "On\n\nQ: How?\nA:"
    assert shortest.shortened == {"dropped_examples", "cut_text", "cut_generation"}
    assert ask("coqa", STORY, context=14)[2].prompt == "Q: H\nA:"


def test_coqa_weighs_turns_alike_across_stories():
    task, story = BUILT_IN["coqa"], case("coqa", STORY)
    answers = [Generation(text, [], 0, "stop") for text in (" me", "no", "no")]
    prediction = task.judge(story, ask("coqa", STORY), answers)
    assert prediction["f1"] == [0.5, 0, 0]
    other = {"generations": ["x"], "f1": [1], "exact_match": [1]}
    assert task.measure([prediction, other])["f1"].value == 100 * 1.5 / 4


def test_natural_questions():
    shots = [{"question": "who is NASA", "answer": ["an agency", "other"]}]
    row = {"question": "why?", "answer": ["x"]}
    assert (
        ask("nq_open", row, shots=shots)[0].prompt == "Q: Who is NASA?\nA: an agency\n\nQ: Why?\nA:"
    )
    [short] = ask("nq_open", row, shots=shots, context=32)
    assert (short.prompt, short.shortened) == ("Q: Why?\nA:", {"dropped_examples"})


def test_translation_in_both_directions():
    assert ask("wmt14_fr_en", PAIR, shots=[PAIR])[0].prompt == "oui = yes\noui ="
    assert ask("wmt14_fr_en", PAIR)[0].prompt == "French: oui\nEnglish:"
    assert ask("wmt14_en_fr", PAIR)[0].prompt == "English: yes\nFrench:"
    assert list(BUILT_IN["wmt14_fr_en"].pick_shots(range(3000), 8)) == list(range(0, 800, 100))


def test_a_summarys_cue_survives_a_short_context():
    row = {"article": "x" * 200, "highlights": "h"}
    hinted, bare = ask("cnn_dailymail", row, context=64)
    assert (hinted.prompt, bare.prompt) == ("x" * 25 + "\nTL;DR:", "x" * 25)
    assert (hinted.request.max_tokens, hinted.shortened) == (32, {"cut_text", "cut_generation"})
    assert hinted.request.sampling == Sampling(1, top_k=2)
    [greedy] = ask("cnn_dailymail", row, greedy=True, baselines=False)
    assert greedy.request.sampling.temperature == 0


def test_three_sentences_of_a_summary_are_scored():
    row = {
        "article": "One is. Two is. Three is. Four is.",
        "highlights": "One is. Two is. Three is.",
    }
    answers = [Generation(text, [], 0, "length") for text in (" " + row["article"], "Nothing.")]
    found = BUILT_IN["cnn_dailymail"].judge(
        case("cnn_dailymail", row), ask("cnn_dailymail", row), answers
    )
    assert (found["generation"], found["rouge2"]) == (row["article"], 1)
    baselines = found["baselines"]
    assert (baselines["lead-3"]["rouge2"], baselines["no hint"]["rouge1"]) == (1, 0)
    assert baselines["random-3"]["summary"].count("\n") == 2


def test_lambada_keeps_the_words_before_the_last():
    assert scored(ask("lambada", {"text": "one two three"})[0]) == ("one two", " three")
    [short] = ask("lambada", {"text": "one two three"}, context=8)
    assert (scored(short), short.shortened) == (("two", " three"), {"cut_text"})


def test_acc_norm_divides_by_characters():
    task, answers = BUILT_IN["arc_easy"], [Score(-6, 1, False, False), Score(-9, 1, False, False)]
    queries = ask("arc_easy", ARC)
    assert scored(queries[0]) == ("Question: Q?\nAnswer:", " " + "x" * 12)
    found = task.measure([task.judge(case("arc_easy", ARC), queries, answers)])
    assert (found["acc"].value, found["acc_norm"].value) == (0, 100)


def test_hellaswag():
    row = {"activity_label": "Tea", "ctx_a": "[header] Boil [title] Pour", "ctx_b": "the man"}
    queries = ask("hellaswag", row | {"endings": ["sips [step] it.", "naps."], "label": "1"})
    assert scored(queries[0]) == ("Tea: Boil. Pour The man", " sips it.")


def test_winograd_in_both_layouts():
    hub = {"text": "The boy met the man and his hat fell.", "pronoun": "his", "pronoun_loc": 24}
    hub |= {"options": ["The boy", "The man"], "label": 1}
    contexts = [f"The boy met the man and the {who}'s" for who in ("boy", "man")]
    local = {"context_options": contexts, "continuation": "hat fell.", "gold": 1}
    assert case("wsc273", hub) == case("wsc273", local)
    assert scored(ask("wsc273", local)[1]) == (contexts[1], " hat fell.")
    assert scored(ask("wsc273", local | {"continuation": "."})[0])[1] == "."


def test_wikitext_counts_before_detokenizing():
    page = " = = A = = \n It is 1 @,@ 000 ( or so ) . \n"
    document = case("wikitext2", {"page": page}).example
    assert document == (" == A ==\nIt is 1,000 (or so).\n", 17, len(page))


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("coqa", STORY | {"answers": {"input_text": ["me"]}}, "3 questions, but 1"),
        ("arc_easy", ARC | {"answerKey": "C"}, "answerKey 'C'"),
        ("piqa", {"goal": "g", "sol1": "a", "sol2": "b", "label": -1}, "from 0 to 1"),
        ("nq_open", {"question": "q", "answer": []}, "empty list"),
        ("lambada", {"text": "word"}, "two words"),
        ("wmt14_fr_en", {"translation": {"de": "ja"}}, "no column translation.fr"),
    ],
)
def test_a_bad_row_is_named(name, row, message):
    with pytest.raises(UserError, match=f"here: .*{message}"):
        case(name, row)
