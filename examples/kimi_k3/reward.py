"""A reward for a model that writes nonsense, on which a real task's would be 0 for every sample and train nothing."""


def even_tokens(completion_ids: list[list[int]], **_: object) -> list[float]:
    """The share of a completion's tokens whose id is even."""
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
