"""A corpus of pages with exact answers, and a scorer for any program that converts them to Markdown.

    python -m benchmarks.documents.build corpus
    foveal convert corpus/seen/*.pdf -o converted --headers keep --report report.jsonl
    python -m benchmarks.documents.score corpus/seen converted --report report.jsonl

Tune on `seen`. Keep `unseen` for the final figures, and do not read its sources before then.
"""
