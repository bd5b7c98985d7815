"""A language model as judge, behind any OpenAI endpoint that gives log-probabilities. It needs `pip install openai`.

JUDGE_URL and JUDGE_KEY say where the judge is served, and JUDGE_MODEL which model it is.
"""

import asyncio
import math
import os

from openai import AsyncOpenAI

MODEL = os.environ.get("JUDGE_MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct")
QUESTION = 'Here is a review: "{review}"\n\nIs this review positive? Answer Yes or No.'

client = AsyncOpenAI(
    base_url=os.environ.get("JUDGE_URL", "http://127.0.0.1:8000/v1"), api_key=os.environ.get("JUDGE_KEY", "none")
)


async def is_positive(completions: list[str]) -> list[float | None]:
    return await asyncio.gather(*map(_judge, completions))


async def _judge(review: str) -> float | None:
    """The probability of Yes against No, which ranks samples that would all get the same verdict."""
    reply = await client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": QUESTION.format(review=review)}],
        max_tokens=1,
        logprobs=True,
        top_logprobs=20,
    )
    tokens = reply.choices[0].logprobs.content
    options = tokens[0].top_logprobs if tokens else []
    yes, no = (sum(math.exp(o.logprob) for o in options if o.token.strip().lower() == word) for word in ("yes", "no"))
    return yes / (yes + no) if yes + no else None  # with no verdict, the sample is left out
