"""What every layer speaks of: problems, candidates, rules, choices, timings and examples."""
