"""`shard=True`: each rank keeps only its share of the gradients and the optimizer's state."""
