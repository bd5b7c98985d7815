"""From a sampler's logits to its tokens. Shapes: B rows, V vocabulary."""

from torch import Tensor

from graftwork.kernels import draw
from graftwork.kernels.draw import ScoredTokens, TokenFilter


class SamplingKernels:
    def draw_tokens(
        self, logits: Tensor, token_filter: TokenFilter, uniform: Tensor | None, num_top: int
    ) -> ScoredTokens:
        """Invert the distribution of each row of fp32 logits [B, V] at its fp64 number in `uniform` [B, 1].

        Without `uniform`, take the most likely token. The logits are left as they are.
        """
        return draw.draw_tokens(logits, token_filter, uniform, num_top)

    def score_tokens(self, logits: Tensor, tokens: Tensor, num_top: int) -> ScoredTokens:
        """Like `draw_tokens` without a filter, for given tokens [B], such as a prompt's."""
        return draw.score_tokens(logits, tokens, num_top)
