"""max_error: which layers run in narrower arithmetic, once the plan in full precision is made."""
