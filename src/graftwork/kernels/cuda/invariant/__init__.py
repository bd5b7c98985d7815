"""The CUDA backend of `batch_invariant=true`, in which a token's forward pass has the same bits in every batch."""
