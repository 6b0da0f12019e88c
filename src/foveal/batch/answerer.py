"""Answers rows with the server's own handlers, and no HTTP."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response

from foveal.batch.embedding import Embedding
from foveal.batch.question import Question
from foveal.batch.rows import Row
from foveal.batch.workers import Worker
from foveal.engine.generation_config import command_defaults
from foveal.engine.request import Job
from foveal.errors import RequestError
from foveal.media.blobs import digest_of
from foveal.server.exchange import Handler, answering
from foveal.server.protocol.json_body import json_object
from foveal.server.protocol.requests import Body, TemplateFields, validated
from foveal.server.routes.chat import ChatBody, chat_completions
from foveal.server.routes.pooling import EmbeddingBody, embeddings
from foveal.server.service import Service
from foveal.server.settings import ServerSettings

_CHAT, _EMBEDDINGS = "/v1/chat/completions", "/v1/embeddings"
ROUTES: Mapping[str, tuple[type[Body], Handler[Any]]] = {
    _CHAT: (ChatBody, chat_completions),
    _EMBEDDINGS: (EmbeddingBody, embeddings),
}


class Answerer(Worker):
    def __init__(
        self,
        settings: ServerSettings,
        question: Question | Embedding | None,
        model: str,
        options: Mapping[str, Any],
    ) -> None:
        self._question, self._seed = question, options.get("seed")
        # The user named a folder's files, where a request's line may be anyone's.
        self._service = Service(model, settings, trusted=bool(question), **options)
        overrides = options.get("override_generation_config")
        self._defaults = command_defaults(overrides, self._service.info.tokenizer.id_of)
        super().__init__(self._service.llm)

    async def _check(self) -> None:
        if isinstance(self._question, Embedding) and not self._service.info.modalities:
            raise RequestError("This model takes no images, so it cannot embed these files.", "model")
        if isinstance(self._question, Question):
            with self._llm.admission.admit() as ticket:
                params = self._question.params(self._defaults)
                await self._llm.plan(ticket, Job({"prompt_token_ids": [0]}, params))

    async def _reply(self, row: Row) -> Any:
        service = self._service
        # The job bounds how many rows wait, so none is turned away for another's size.
        with service.llm.admission.admit() as ticket:
            body, handler = await ticket.run(lambda: self._request(row))
            with answering(service, body):
                reply = await handler(service, ticket, body)
        assert isinstance(reply, Response)
        return json.loads(bytes(reply.body))

    def _request(self, row: Row) -> tuple[Body, Handler[Any]]:
        if isinstance(row.content, Exception):
            raise row.content
        if isinstance(row.content, bytes):
            line = json_object(row.content)
            url, given = line["url"], line["body"]
        else:
            assert self._question
            if isinstance(self._question, Embedding):
                url, given = _EMBEDDINGS, self._question.body(row.content)
            else:
                url, given = _CHAT, self._question.body(row.content, self._defaults)
            given["model"] = next(iter(self._service.settings.lora_modules), None)
        kind, handler = ROUTES[url]
        body = validated(kind, given)
        if isinstance(body, TemplateFields) and body.chat_template is not None:
            raise RequestError(
                "chat_template is not supported in a line; --chat-template sets one for the job.",
                "chat_template",
            )
        if isinstance(body, ChatBody):
            if body.stream:
                raise RequestError("stream is not supported in a batch.", "stream")
            if body.seed is None and self._seed is not None:
                # The engine deals out seeds in order of arrival, which a resume or a replica would change.
                body.seed = int.from_bytes(digest_of(self._seed, row.number)[:7])
        return body, handler
