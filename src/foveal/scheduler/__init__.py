"""Decides what each step computes. It deals in numbers of pages and rows, never in tensors."""
