"""Speculative decoding without a draft model.

Drafted tokens are appended to a step, every row is sampled as usual, and rows are kept for as long as they
equal the draft. A sample depends only on its logits, its seed and its place, so no bit of an answer changes.
"""
