"""`lm sample`'s conversations, searches and endless output."""

import io
import json
import sys

import jax
import pytest

import lm as api
from lm.inference.engine import Engine
from lm.ingest.readers.prompts import has_header
from tests.helpers import MODERN, random_run, write
from tests.tokenizer.test_chat import END, TURN, chat_tokenizer

GREEDY = ("--temperature", 0, "--max-tokens", 4)


@pytest.fixture
def prompts(monkeypatch):
    """A chat model in `run`, and the prompts that it is given."""
    random_run("run", MODERN.model_copy(update={"vocab_size": 259}), chat_tokenizer())
    seen, check = [], Engine.check_ids
    monkeypatch.setattr(Engine, "check_ids", lambda self, ids: seen.append(ids) or check(self, ids))
    return seen


def turns(*texts):
    return (*(token for text in texts for token in (*text.encode(), TURN)), END)


def test_a_conversation_remembers_its_turns(lm, prompts, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("hi\n\n" + "x" * 99 + "\nmore\n"))
    status, out, err = lm("sample", "run", "--chat", "--system", "S", "--json", *GREEDY)
    first, second = map(json.loads, out.splitlines())
    assert (status, first["prompt"], second["prompt"]) == (0, "hi", "more")
    assert prompts == [turns("S", "hi"), turns("S", "hi", first["text"], "more")]
    assert "Error: The message takes 103 tokens" in err  # and the conversation went on without it


def test_the_oldest_turns_make_room_and_the_system_message_stays(prompts, capsys):
    said = [("system", "S"), ("user", "a" * 50), ("assistant", "b" * 10), ("user", "c")]
    api.load("run").generate([{"role": r, "content": text} for r, text in said], max_tokens=4)
    assert prompts == [turns("S", "c")] and "oldest turns" in capsys.readouterr().err


def test_a_full_conversation_keeps_its_start_for_some_turns(prompts):
    model, messages = api.load("run"), []
    for n in range(30):
        messages.append({"role": "user", "content": chr(65 + n)})
        model.generate(messages, max_tokens=1)
        messages.append({"role": "assistant", "content": ""})
    starts = [prompt[0] for prompt in prompts]
    assert all(prompt[-3] == 65 + n and len(prompt) < 64 for n, prompt in enumerate(prompts))
    assert 1 < len(set(starts)) <= 6  # Cutting as little as possible would give 11.


def test_sample_takes_a_lone_conversation(prompts):
    model, messages = api.load("run"), [{"role": "user", "content": "hi"}]
    assert len(model.sample(messages, num_samples=2, max_tokens=2)) == 2
    assert prompts == [turns("hi")] * 2
    with pytest.raises(api.UserError, match="pairs of strings"):
        model.score([(messages, "yes")])
    with pytest.raises(TypeError, match="Did you mean beams"):
        model.generate(messages, num_beams=2)


def test_one_beam_is_greedy(trained_run):
    model = api.load(trained_run)
    greedy = model.generate("the", temperature=0, max_tokens=30)
    assert model.generate("the", beams=1, max_tokens=30, seed=0) == greedy
    assert model.generate("the", beams=1, max_tokens=30, seed=0, temperature=5) != greedy


def test_prompts_from_a_file_are_separate_conversations(lm, prompts):
    table = write("p.csv", "system,prompt\nS,a\n,b\n,\n")
    out = lm("sample", "run", "--prompts", table, "--json", *GREEDY)[1]
    assert prompts == [turns("S", "a"), turns("b")]
    assert [json.loads(line)["prompt"] for line in out.splitlines()] == ["a", "b", ""]
    assert (
        "leave out --system"
        in lm("sample", "run", "--prompts", table, "--chat", "--system", "T")[2]
    )
    alone = lm("sample", "run", "b", "--chat", *GREEDY)[1]
    assert alone == json.loads(out.splitlines()[1])["text"] + "\n"


def test_a_model_with_no_template_cannot_chat(lm, trained_run):
    status, out, err = lm("sample", trained_run, "hi", "--chat")
    assert (status, out) == (2, "") and "no chat template" in err


def test_a_search_prints_what_the_api_finds(lm, trained_run):
    expected = api.load(trained_run).generate("the", beams=3, max_tokens=9, length_penalty=2)
    flags = ("--beams", 3, "--max-tokens", 9, "--length-penalty", 2)
    assert lm("sample", trained_run, "the", *flags)[:2] == (0, f"the{expected}\n")


@pytest.mark.slow
def test_a_billion_samples_begin_at_once(lm, trained_run, monkeypatch):
    shown, batches, generate = [], [], Engine.generate
    group = 256 * jax.local_device_count()

    def show(text, **_):
        shown.append(text)
        if len(shown) == group + 44:
            raise api.UserError("enough")

    def spy(self, requests, **options):
        batches.append(len(requests))
        return generate(self, requests, **options)

    monkeypatch.setattr("lm.cli.consoles.show", show)
    monkeypatch.setattr(Engine, "generate", spy)
    lm("sample", trained_run, "the", "--num-samples", 10**9, "--max-tokens", 8, "--seed", 0)
    assert batches == [group, group] and shown[1:44] != shown[group + 1 :]


@pytest.mark.parametrize(("text", "is_table"), [('"Q";a\n1;2', True), ("q, or a\n", False)])
def test_a_piped_table_is_told_from_one_input(text, is_table):
    assert has_header(text, ["q"]) == is_table and not has_header(text, ["q", "c"])


def test_a_schema_gives_a_line_of_json_for_each_sample(lm, trained_run):
    schema = {"type": "array", "items": {"enum": ["é", 7]}, "minItems": 3, "maxItems": 3}
    write("schema.json", json.dumps(schema, indent=2, ensure_ascii=False).encode("utf-16"))
    command = "sample", trained_run, "the", "--json-schema", "schema.json", "--temperature", 9
    status, out, err = lm(*command, "--num-samples", 2)
    lists = list(map(json.loads, out.splitlines()))
    assert status == 0 and "Warning" not in err
    assert [len(each) for each in lists] == [3, 3] and {*lists[0], *lists[1]} <= {"é", 7}
    assert lm(*command, "--max-tokens", 1)[1:] == (
        "[\n",
        "Warning: the JSON on line 1 is cut short. Raise --max-tokens.\n",
    )
    for other in (["--stop", "7"], ["--task", "summarize"]):
        assert "or a schema, not both" in lm(*command, *other)[2]
    for text, message in (("{", "not valid JSON"), ("null", "must hold"), ("", "schema.json")):
        write("schema.json", text)
        status, _, err = lm(*command)
        assert status == 2 and message in err
