"""`BudgetSampler`: batches that each cost at most a budget of tokens or seconds."""
