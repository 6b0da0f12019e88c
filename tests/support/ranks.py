"""Compares an engine on ranks with one in a single process, and finds the ranks' processes."""

from unittest import mock

import psutil
import torch

from foveal import LLM, SamplingParams
from tests.support.engines import greedy

TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
BOTH = TENSOR | PIPELINE
SMOLVLM, UNSPLIT = (
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    {"mm_processor_kwargs": {"do_image_splitting": False}},
)


def logprobs(llm, conversations, tokens=3, **options):
    """[tokens, vocabulary]: all of the logits, less a constant a row, behind each answer's tokens."""
    size = llm._engine.info.vocab_size
    # The tokens are forced, so that a near tie cannot send two engines down different paths.
    with mock.patch.object(SamplingParams._options["logprobs"], "checked", lambda count: count):  # any count
        outputs = llm.chat(conversations, greedy(tokens, logprobs=size, allowed_token_ids=[70]), **options)
    rows = [row for output in outputs for row in output.outputs[0].logprobs]
    return torch.tensor([[row[token_id].logprob for token_id in range(size)] for row in rows])


class Yardstick:
    """What one process gives, and how far from that tensor ranks may lie.

    Stages pass whole float32 rows on, so they may differ in no bit. Tensor ranks round each part of a
    row on that part's own scale, which is no coarser than the whole row's. They therefore lie no further
    from float32 than one process does, and the two at most twice that far from each other.
    """

    def __init__(self, model, measure, **options):
        self._measure = measure
        self.expected = measure(LLM(model, **options))
        exact = measure(LLM(model, **options | {"dtype": "float32", "quantization": None}))
        self.tolerance = 2 * distance(self.expected, exact)

    def check(self, llm):
        measured = self._measure(llm)
        if llm._engine._core.executor._group.size == llm._engine._core.executor.depth:
            assert torch.equal(measured, self.expected)
        else:
            assert 0 < distance(measured, self.expected) <= self.tolerance


def distance(a, b):
    return float((a - b).square().mean().sqrt())


def host_of(llm):
    return llm._engine._core.executor._group._host


def processes_of(llm):
    """The launcher, and then the ranks in their order."""
    launcher = psutil.Process(host_of(llm)._launcher.pid)
    return [launcher, *sorted(launcher.children(), key=lambda rank: (rank.create_time(), rank.pid))]


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def listening_addresses(processes):
    sockets = [each for process in processes for each in process.net_connections()]
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


def pointer(prompt):
    """A head that ranks can import."""
    return prompt.hidden_states @ prompt.output_embeddings([3, 4]).T


def broken(prompt):
    raise ValueError("planted")
