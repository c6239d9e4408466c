"""The token store that a launch trains on, with a validation set that no weights have seen."""

from collections.abc import Callable

from lm.data.estimate import CorpusSize, estimate_corpus
from lm.data.prepare import prepare_corpus
from lm.data.store.manifest import Store
from lm.data.vocabulary import is_learned
from lm.errors import tell
from lm.tokenizer.base import UnknownCharacters
from lm.tokenizer.build import named_tokenizer, names_gpt2
from lm.training.setup import finetune, lineage, own_tokens, resume
from lm.training.setup.launch import Launch
from lm.training.setup.text_store import prepare_text


def corpus_for(launch: Launch, once_listed: Callable[[], None]) -> Store:
    """`once_listed` is called between finding the files and tokenizing them."""
    run = launch.run
    if store := launch.own_store():
        once_listed()
        if launch.fork:
            store = lineage.split_to_go_on_from(store, launch.fork.run, launch.config)
        store = _with_text(launch, store)
        tell(store.describe())
        return store

    store = _prepared(launch, once_listed)
    if run.has_begun():
        store = lineage.split_to_resume(store, run)
    elif launch.starting_run:
        store = lineage.split_to_go_on_from(store, launch.starting_run, launch.config)
    store = _with_text(launch, store)
    tell(store.describe())
    if run.has_begun():
        own_tokens.check_made_again(run, launch.config, store)
    else:
        finetune.check_chats_are_turns(launch.tokenizer, launch.request.keys, store.summary)
    return store


def estimate_for(launch: Launch) -> CorpusSize:
    """Before the store is made. Unlike a dry run, it may download the tokenizer."""
    name = launch.config.data.tokenizer
    tokenizer = None if is_learned(name) or names_gpt2(name) else named_tokenizer(name)
    return estimate_corpus(launch.example_format, tokenizer)


def _with_text(launch: Launch, examples: Store) -> Store:
    config = launch.config
    if not config.data.text:
        return examples
    if launch.run.has_begun():
        return lineage.text_to_resume(examples, launch.run, config.data)
    text = prepare_text(config.data, examples.tokenizer)
    return lineage.text_to_go_on_from(examples, text, launch.starting_run, config)


def _prepared(launch: Launch, once_listed: Callable[[], None]) -> Store:
    try:
        with launch.explaining_sources():
            return prepare_corpus(
                launch.example_format,
                tokenizer=launch.tokenizer,
                once_listed=once_listed,
                quiet=True,
            )
    except UnknownCharacters as error:
        if not launch.run.has_begun():
            raise
        raise resume.corpus_refusal(
            launch.run.path, launch.run.record().corpus, f"the corpus has changed ({error})"
        ) from None
