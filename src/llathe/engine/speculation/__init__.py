"""Speculative decoding: proposers offer draft tokens, which `jobs.Generation` verifies."""
