"""How Qwen3.5's decoder takes turns, whichever tower it is given."""

from foveal.prompt.processor import Processor


class Qwen35Chat(Processor):
    stop_tokens = ("<|im_end|>", "<|endoftext|>")
    turn_token = "<|im_start|>"
    shown_tokens = ("<think>", "</think>", "<tool_call>", "</tool_call>")
