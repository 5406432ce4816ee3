"""Weight search: random search over the parameters, which needs only the loss."""
