"""`/score` and `/v1/rerank`"""

import time
from collections.abc import Callable, Sequence
from typing import Annotated, ClassVar

from fastapi import APIRouter
from pydantic import Field

from foveal.engine.aio.admission import Ticket
from foveal.engine.request import Delta, Job
from foveal.engine.scoring import Scoring
from foveal.errors import RequestError, places_in
from foveal.options.pooling import PoolingParams
from foveal.options.unknown_fields import Unsupported, instead
from foveal.prompt.retrieval import Pair, pairs_of, shortened
from foveal.server.exchange import Reply, post
from foveal.server.protocol.replies import media_field, new_id, usage
from foveal.server.protocol.requests import Body, MediaFields
from foveal.server.protocol.types import Batch, NonNegative
from foveal.server.protocol.wire import Json
from foveal.server.routes.pooling import Item
from foveal.server.service import Service, check_batch

router = APIRouter()
_Inputs = str | Item | Batch[str | Item]


class _ScoringBody(Body, MediaFields):
    unsupported: ClassVar = {
        **dict.fromkeys(
            ("use_activation", "activation"), Unsupported("Take the logit of the score.", (True,))
        ),
        **instead("Send instruction.", "chat_template_kwargs", "chat_template"),
        **instead("Send max_tokens_per_doc.", "max_chunks_per_doc"),
        **instead("Send the fields' text as each document.", "rank_fields"),
    }

    truncated_side = "right"

    instruction: str | None = None
    max_tokens_per_doc: NonNegative = 0  # no limit, as in vLLM
    max_tokens_per_query: NonNegative = 0
    user: str | None = None

    def field_behind(self, error: RequestError) -> str | None:
        """An embedder reads a query apart from its documents, so it may be the query that is too long."""
        is_of_query = error.param == "prompt" and any(place.name == "query" for place in error.path[:1])
        return super().field_behind(RequestError("", "query") if is_of_query else error)

    def jobs(self, service: Service, queries: _Inputs, documents: _Inputs, field: str) -> list[Job]:
        check_batch(len(_listed(documents)), field)
        pairs = pairs_of(_plain(queries), _plain(documents), self.instruction)
        pairs = self._shortened(pairs, service)
        options, adapter = self.prompt_options(), service.adapters.for_model(self.model)
        return [
            Job(pair, None, options, adapter, place, PoolingParams(), priority=self.priority)
            for pair, place in zip(pairs, places_in(field, len(pairs)), strict=True)
        ]

    async def read(self, ticket: Ticket, jobs: Callable[[], list[Job]]) -> list[Job]:
        """Counting tokens may take long, however few the body's values are."""
        if self.max_tokens_per_doc or self.max_tokens_per_query:
            return await ticket.run(jobs, is_large=True)
        return await ticket.read(jobs)

    def _shortened(self, pairs: list[Pair], service: Service) -> list[Pair]:
        def cut(parts: Sequence[object], tokens: int) -> Sequence[object]:
            return (
                shortened(parts, tokens, service.info.tokenizer, service.info.max_length) if tokens else parts
            )

        queries = {id(pair.query): pair.query for pair in pairs}  # One may serve all the documents.
        queries = {key: cut(query, self.max_tokens_per_query) for key, query in queries.items()}
        return [
            Pair(queries[id(query)], cut(document, self.max_tokens_per_doc), instruction)
            for query, document, instruction in pairs
        ]


class ScoreBody(_ScoringBody):
    prompt_fields = ("documents", "text_2")
    spellings = (("query", "queries"), ("query", "text_1"))

    queries: _Inputs | None = None
    documents: _Inputs | None = None
    text_1: _Inputs | None = None  # vLLM's older names
    text_2: _Inputs | None = None


class RerankBody(_ScoringBody):
    prompt_fields = ("documents",)

    query: str | Item
    documents: _Inputs
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool = True


@post(router, "/v1/score", ScoreBody)
@post(router, "/score", ScoreBody)
async def score(service: Service, ticket: Ticket, body: ScoreBody) -> Reply:
    """How well each document answers the query, or its own one of several: from 0 to 1, or a cosine."""

    def jobs() -> list[Job]:
        match body.queries, body.documents, body.text_1, body.text_2:
            case (queries, documents, None, None) | (None, None, queries, documents) if (
                queries is not None and documents is not None
            ):
                return body.jobs(
                    service, queries, documents, "documents" if body.text_2 is None else "text_2"
                )
        raise RequestError("Send queries and documents, or else text_1 and text_2.", "documents")

    def whole(outputs: Sequence[Delta]) -> Json:
        data = [
            {"index": index, "object": "score", "score": float(output.tensors[0]), **media_field(output)}
            for index, output in enumerate(outputs)
        ]
        head = {"id": new_id("score-"), "created": int(time.time()), "model": service.name_for(body.model)}
        return {**head, "object": "list", "data": data, "usage": usage(outputs)}

    return await _answer(service, ticket, await body.read(ticket, jobs), whole)


@post(router, "/rerank", RerankBody)
@post(router, "/v2/rerank", RerankBody)
@post(router, "/v1/rerank", RerankBody)
async def rerank(service: Service, ticket: Ticket, body: RerankBody) -> Reply:
    """The documents that best answer the query, the best first."""

    def whole(outputs: Sequence[Delta]) -> Json:
        results: list[Json] = []
        for index, (output, given) in enumerate(zip(outputs, _plain(body.documents), strict=True)):
            document = {"document": {"text": given} if isinstance(given, str) else given}
            scored = {"index": index, "relevance_score": float(output.tensors[0]), **media_field(output)}
            results.append(scored | document if body.return_documents else scored)
        results.sort(key=lambda result: -result["relevance_score"])
        head = {"id": new_id("rerank-"), "model": service.name_for(body.model)}
        return {**head, "results": results[: body.top_n or None], "usage": usage(outputs)}

    jobs = await body.read(ticket, lambda: body.jobs(service, body.query, body.documents, "documents"))
    return await _answer(service, ticket, jobs, whole)


async def _answer(
    service: Service, ticket: Ticket, jobs: Sequence[Job], whole: Callable[[Sequence[Delta]], Json]
) -> Reply:
    scoring = Scoring(jobs, by_cosine=service.info.scores_by_cosine)
    return await service.answer(ticket, scoring.jobs, lambda outputs: whole(scoring.scores(outputs)))


def _listed(given: _Inputs) -> Sequence[str | Item]:
    return given if isinstance(given, list) else [given]


def _plain(given: _Inputs) -> list[str | Json]:
    return [each if isinstance(each, str) else each.model_dump(exclude_none=True) for each in _listed(given)]
