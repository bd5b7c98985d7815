import re


def right_age(completions: list[str], age: list[int], **_: object) -> list[float]:
    """1 if the first number in a completion is the age that was asked for."""
    firsts = [re.findall(r"\d+", completion)[:1] for completion in completions]
    return [float(first == [str(wanted)]) for first, wanted in zip(firsts, age, strict=True)]
