"""Shows a row as the model sees it, under a chat template that is short enough to write expected values in."""

from functools import cache
from itertools import groupby

from graftwork.data.readers import Row
from harness.chat import ORIGIN, byte_model, encoder, oracle

TEMPLATE = """
{%- if tools %}<system>tools:{% for tool in tools %} {{ tool.function.name }}{% endfor %}<end>{% endif %}
{%- if enable_thinking is false %}<system>no thinking<end>{% endif %}
{%- for m in messages %}<{{ m.role }}>
    {%- if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}
    {%- for call in m.tool_calls %}[{{ call.function.name }} {{ call.function.arguments | tojson }}]{% endfor %}<end>
{%- endfor %}
{%- if add_generation_prompt %}<assistant>{% endif %}"""


@cache
def short_model():
    return byte_model(TEMPLATE, special="<system> <user> <assistant> <tool>", eos="<end>")


def marked(row, use="sft", folder=None, **settings):
    """Return a row's text with its trained tokens between ⟦ and ⟧. `use` is sft, dpo, kto or rl. A bar parts two sides.

    An undesirable answer starts with a minus.
    """
    folder = folder or short_model()
    rows, decode = encoder(folder, **settings), oracle(folder).decode
    row = row if isinstance(row, Row) else Row(row, ORIGIN)
    if use == "rl":
        return decode(rows.encode_prompt(row).ids)
    texts = []
    for example in {"sft": rows.encode, "dpo": rows.encode_preference, "kto": rows.encode_feedback}[use](row).examples:
        runs = groupby(zip(example.tokens.tolist(), [0, *example.weights], strict=True), lambda pair: bool(pair[1]))
        spans = ((decode([token for token, _ in run]), trained) for trained, run in runs)
        texts.append(
            "-" * bool((example.weights < 0).any())
            + "".join(f"⟦{text}⟧" if trained else text for text, trained in spans)
        )
    return " | ".join(texts)
