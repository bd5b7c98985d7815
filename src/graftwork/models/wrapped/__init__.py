"""The `transformers` backend: any causal model of that library behind the engine's model protocol.

transformers supplies the structure of the forward pass. The projections, the stacked experts and, where a check allows
it, the attention are replaced by graftwork's own. The library is imported only once a model needs it, as that is slow.
"""
