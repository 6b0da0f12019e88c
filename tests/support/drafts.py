"""Drafts whose rightness a test chooses."""

from contextlib import contextmanager
from unittest import mock

from foveal.speculative.drafter import Drafted, Drafter
from tests.support.engines import bits

OFF = {"num_speculative_tokens": 0}


@contextmanager
def drafts_from(outputs, right, wrong_token=7):
    """Each draft is `right` tokens of the known answer, and then three that need not be."""
    known = [[*output.prompt_token_ids, *answer.token_ids] for output in outputs for answer in output.outputs]

    def propose(_, token_ids, most, fixed_rows):
        rest = next((ids[len(token_ids) :] for ids in known if ids[: len(token_ids)] == token_ids), [])
        return [Drafted(token_id, False) for token_id in [*rest[:right], *[wrong_token] * 3][:most]]

    with mock.patch.object(Drafter, "propose", propose):
        yield


def whole(outputs):
    return [(bits(each), [(a.finish_reason, a.stop_reason) for a in each.outputs]) for each in outputs]


def accepted(outputs):
    return sum(output.metrics.num_accepted_draft_tokens for output in outputs)
