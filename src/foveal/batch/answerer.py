"""Answers rows with the server's own handlers, and no HTTP."""

import json
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from anyio.from_thread import start_blocking_portal
from fastapi import Response

from foveal.batch.question import Question
from foveal.batch.rows import Row
from foveal.engine.request import Job
from foveal.errors import EngineError, RequestError
from foveal.media.blobs import digest_of
from foveal.server.exchange import Handler, answering
from foveal.server.protocol.json_body import json_object
from foveal.server.protocol.requests import Body, TemplateFields, validated
from foveal.server.protocol.wire import Json
from foveal.server.routes.chat import ChatBody, chat_completions
from foveal.server.routes.pooling import EmbeddingBody, embeddings
from foveal.server.service import Service
from foveal.server.settings import ServerSettings

_CHAT = "/v1/chat/completions"
ROUTES: Mapping[str, tuple[type[Body], Handler[Any]]] = {
    _CHAT: (ChatBody, chat_completions),
    "/v1/embeddings": (EmbeddingBody, embeddings),
}


@dataclass(frozen=True)
class Setup:
    """All that a process needs to answer a job's rows."""

    model: str
    options: Mapping[str, Any]
    settings: ServerSettings
    question: Question | None


class Answerer:
    """Safe from any thread. Rows that wait are fetched and decoded while the model runs."""

    def __init__(self, setup: Setup) -> None:
        self._question, self._seed = setup.question, setup.options.get("seed")
        with ExitStack() as stack:
            # The user named a folder's files, where a request's line may be anyone's.
            self._service = Service(
                setup.model, setup.settings, trusted=bool(setup.question), **setup.options
            )
            stack.callback(self._service.close)
            self._portal = stack.enter_context(start_blocking_portal())
            stack.callback(self._portal.call, self._portal.stop, True)  # cancels the rows in progress
            if setup.question:
                self._portal.call(self._check, setup.question)
            self.close = stack.pop_all().close

    def submit(self, row: Row) -> Future[Json]:
        """Gives the row's record. It fails only if the engine can answer no other row either."""
        return self._portal.start_task_soon(self._record, row)

    async def _check(self, question: Question) -> None:
        """Refuses a question once, and not for each row."""
        with self._service.llm.admission.admit() as ticket:
            await self._service.llm.plan(ticket, Job({"prompt_token_ids": [0]}, question.params()))

    async def _record(self, row: Row) -> Json:
        try:
            return row.answered(await self._reply(row))
        except Exception as error:
            if isinstance(error, EngineError) and (health_error := self._service.llm.health_error()):
                raise EngineError(f"{health_error} {error}") from error
            return row.failed(error)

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
            url, given = _CHAT, self._question.body(row.content)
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
