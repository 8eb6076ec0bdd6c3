"""The loop IR, its index algebra, its verifier and its reference evaluator."""
