"""The jobs that score pairs. A reranker reads each pair, and an embedder each side, to take their cosine."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from foveal.engine.request import Delta, Job
from foveal.errors import Place, RequestError
from foveal.prompt.inputs import Parts
from foveal.prompt.retrieval import Pair


class Scoring:
    def __init__(self, jobs: Sequence[Job], *, by_cosine: bool) -> None:
        """Each job's prompt is a `Pair`."""
        self.jobs = list(jobs)
        """Those to run: one for each pair, and then with an embedder one for each query."""
        self.sides = [[index] for index in range(len(jobs))]
        """For each pair, the jobs from which its score comes."""
        if not by_cosine:
            return
        queries: dict[tuple[int, int], int] = {}  # One may serve all the documents.
        is_shared = len({id(cast(Pair, job.prompt).query) for job in jobs}) == 1
        for index, job in enumerate(jobs):
            query, document, instruction = cast(Pair, job.prompt)
            if instruction is not None:
                raise RequestError("instruction is for a reranker. Put it in the query.", "instruction")
            if (key := (id(query), id(job.lora))) not in queries:
                queries[key] = len(self.jobs)
                place = Place("query", None if is_shared else index)
                self.jobs.append(
                    replace(job, prompt=Parts(query) if query else "", task="embed", place=place)
                )
            self.jobs[index] = replace(job, prompt=Parts(document) if document else "", task="embed")
            self.sides[index].insert(0, queries[key])

    def scores(self, outputs: Sequence[Delta]) -> list[Delta]:
        """From the jobs' outputs to one for each pair."""
        return [scored([outputs[index] for index in sides]) for sides in self.sides]


def scored(sides: Sequence[Delta]) -> Delta:
    """An embedder's two prompts are reported as one, the query first."""
    if len(sides) == 1:
        return sides[0]
    query, document = sides
    # In NumPy's own sums, which do not depend on the number of threads.
    a, b = (side.tensors[0].numpy().astype(np.float64) for side in sides)
    cosine = (a * b).sum() / max(np.sqrt((a * a).sum() * (b * b).sum()), 1e-12)
    shift = len(query.prompt_token_ids)
    later = [
        replace(report, spans=tuple((start + shift, end + shift) for start, end in report.spans))
        for report in document.media
    ]
    return replace(
        document,
        prompt_token_ids=query.prompt_token_ids + document.prompt_token_ids,
        num_cached_tokens=query.num_cached_tokens + document.num_cached_tokens,
        media=query.media + later,
        tensors=[cosine],
    )
