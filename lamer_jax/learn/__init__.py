"""Returns, advantages, the loss and the update: pure functions of `Trials`."""
