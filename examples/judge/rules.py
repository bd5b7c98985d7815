"""A classifier of sentiment is content with any praise, so a rule keeps the review on its subject."""


def one_sentence_on_topic(completions: list[str], thing: list[str]) -> list[bool]:
    return [
        name in text.lower() and text.rstrip().endswith((".", "!"))
        for text, name in zip(completions, thing, strict=True)
    ]
