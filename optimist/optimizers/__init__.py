"""Builds a run's optimizers from its options, and checks them. The update rules are in `optim`."""
