"""The MCMC moves, one per module. Each implements the `sampling.chain.Move` protocol."""
