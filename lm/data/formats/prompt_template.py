"""A run's prompt, such as `Q: {question}`, as a chat template that other programs can run.

It keeps to the Jinja that Transformers and llama.cpp share, and has a user's text only in strings.
"""

from lm.data.template import Template, split_prompt
from lm.ingest.readers.templates import FIELD
from lm.tokenizer.base import Tokenizer

# Earlier turns are written as the run's examples were. `opening`, `answer` and `end` come before.
_CONVERSATION = r"""
{%- set turn = namespace(opening=opening, spaces='') -%}
{%- for message in messages -%}
  {%- set text = message['content'] or '' -%}
  {%- if message['role'] == 'user' -%}
    {%- set whole = prompt(text) -%}
    {%- set kept = whole.rstrip(' ') if spaces_join_the_answer else whole -%}
    {{- (turn.opening + start(kept, turn.opening == opening)) or end_of_text -}}
    {%- set turn.opening = opening -%}
    {%- set turn.spaces = '' if kept == whole else ' ' -%}
  {%- elif message['role'] == 'assistant' -%}
    {{- ('' if text.startswith(' ') else turn.spaces) + text + end -}}
  {%- elif message['role'] == 'system' -%}
    {%- set turn.opening = turn.opening + (text + '\n\n' if text else '') -%}
  {%- else -%}
    {{- raise_exception('This model takes only system, user and assistant turns.') -}}
  {%- endif -%}
{%- endfor -%}
"""
_SOURCE = r"""
{%- if messages | length != 1 or messages[0]['role'] != 'user' -%}
  {{- raise_exception('This model takes one message, from the user.') -}}
{%- endif -%}
{%- set whole = prompt(messages[0]['content']) -%}
{{- opening + start(whole.rstrip(' ') if spaces_join_the_answer else whole, true) + end -}}
"""
# What follows the start token, with or without the space that some tokenizers put before a text.
_AS_IT_IS = "text"
_WITH_A_SPACE = "' ' + text if is_first and text and not text.startswith(' ') else text"
_WITHOUT_A_SPACE = "text[1:] if is_first and text.startswith(' ') else text"
# As `Template.prompt_for`. Jinja cannot parse JSON, so this reads a flat object of strings, in
# which every fourth piece between quotation marks is a key, and refuses any other.
_CELL = r"""
{%- macro cell(text, column) -%}
  {%- set pieces = text.replace('\\\\', '\\u005c').replace('\\"', '\\u0022').split('"') -%}
  {%- set quoted = pieces if pieces[0] | trim == '{' else text.split("'") -%}
  {%- set is_object = quoted | length > 1 and quoted[0] | trim == '{' -%}
  {%- if is_object and columns | length == 1 -%}
    {%- set key = (quoted[1] | trim | lower).split('.')[0] -%}
    {%- set is_own = key == (column | trim | lower).split('.')[0] -%}
    {%- set is_object = is_own and (quoted | length <= 5 or '.' in column) -%}
  {%- endif -%}
  {%- set found = namespace(text=text if column == columns[0] and not is_object else '') -%}
  {%- if is_object -%}
    {%- if pieces | length < 5 or (pieces | length) % 4 != 1 or pieces[-1] | trim != '}' -%}
      {{- raise_exception(how_to_fill) -}}
    {%- endif -%}
    {%- for n in range(1, pieces | length, 4) -%}
      {%- set value = pieces[n + 2].replace('\\n', '\n').replace('\\t', '\t') -%}
      {%- set value = value.replace('\\r', '\r').replace('\\/', '/').replace('\\u0022', '"') -%}
      {%- if pieces[n - 1] | trim != ('{' if n == 1 else ',') or pieces[n] not in columns
          or pieces[n + 1] | trim != ':' or '\n' in pieces[n + 2]
          or '\\' in value.replace('\\u005c', '') -%}
        {{- raise_exception(how_to_fill) -}}
      {%- endif -%}
      {%- if pieces[n] == column -%}
        {%- set found.text = value.replace('\\u005c', '\\') -%}
      {%- endif -%}
    {%- endfor -%}
  {%- endif -%}
  {{- found.text | trim if strips_cells else found.text -}}
{%- endmacro -%}
"""
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r"})


def with_prompt_as_chat_template(
    tokenizer: Tokenizer,
    template: Template | None,
    for_encoder: bool = False,
    for_llama_cpp: bool = False,
) -> Tokenizer:
    """Its chat template puts a user's message as `encode_input` does.

    A run with no prompt keeps the template that it has.
    """
    if template is None or not template.prompt:
        return tokenizer
    if reason := why_unwritable(tokenizer, template):
        refusal = f"{{{{- raise_exception({_string(reason)}) -}}}}"
        return tokenizer.with_metadata(chat_template=refusal)
    columns = template.columns
    variables = {
        "opening": _string(tokenizer.decode(tokenizer.prefix)),
        "end": _string(tokenizer.decode([tokenizer.eos])),
        "end_of_text": _string(tokenizer.decode([tokenizer.end_of_text])),
        "columns": f"[{', '.join(map(_string, columns))}]",
        "spaces_join_the_answer": "true" if split_prompt("a ", tokenizer)[1] else "false",
        "strips_cells": "true" if for_encoder else "false",
        "how_to_fill": _string(
            f"Give a text, or a JSON object of strings with no \\u escapes, whose keys are among: "
            f"{', '.join(columns)}."
        ),
    }
    lines = [f"{{%- set {name} = {value} -%}}" for name, value in variables.items()]
    start = _AS_IT_IS
    if spaces_only_a_texts_start(tokenizer):
        if for_llama_cpp:  # which puts one after every special token
            start = _WITHOUT_A_SPACE
        elif not template.prompt.startswith(tuple(tokenizer.added_tokens)):
            start = _WITH_A_SPACE
    lines.append(f"{{%- macro start(text, is_first) -%}}{{{{- {start} -}}}}{{%- endmacro -%}}")
    lines.append(_CELL.strip())
    lines.append(f"{{%- macro prompt(text) -%}}{_filled(template.prompt)}{{%- endmacro -%}}")
    lines.append((_SOURCE if for_encoder else _CONVERSATION).strip())
    return tokenizer.with_metadata(chat_template="\n".join(lines))


def spaces_only_a_texts_start(tokenizer: Tokenizer) -> bool:
    """Llama 2's puts a space before a text, but not if the start token is written before it."""
    if not (tokenizer.prefix and tokenizer.adds_space):
        return False
    written = tokenizer.encode_marked(f"{tokenizer.decode(tokenizer.prefix)}a", mark="")
    return tuple(written) != tokenizer.encode_prompt("a")


def why_unwritable(tokenizer: Tokenizer, template: Template | None) -> str | None:
    """In what a chat template writes, every special token's spelling becomes that token."""
    if template is None or not template.prompt:
        return None
    prompt = template.prompt
    for spelling, token in tokenizer.added_tokens.items():
        if spelling in prompt and token not in tokenizer.encode(prompt):
            return (
                f"This model's prompt has {spelling} as plain text, which a chat template cannot "
                "write. Use lm sample with the input alone, or tune with another prompt."
            )
    return None


def _filled(prompt: str) -> str:
    """The Jinja that writes a prompt, with each column's cell in its place."""
    parts = []
    start = 0
    for field in FIELD.finditer(prompt):
        parts.append(_string(prompt[start : field.start()]))
        parts.append(f"cell(text, {_string(field[1])})" if field[1] else _string(field[0][0]))
        start = field.end()
    parts.append(_string(prompt[start:]))
    return "".join(f"{{{{- {part} -}}}}" for part in parts if part != '""')


def _string(text: str) -> str:
    """Only the escapes that llama.cpp knows. Any other character stands for itself."""
    return f'"{text.translate(_ESCAPES)}"'
