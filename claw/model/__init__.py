"""The language model as sampler, teacher and learner all use it: each distinct prefix is computed once."""
