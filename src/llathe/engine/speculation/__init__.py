"""Speculative decoding: proposers offer draft tokens, which `jobs.Generation` verifies.

The `Speculator` chooses each step's proposer and the drafts' lengths, by what it has measured.
"""
