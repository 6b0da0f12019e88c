"""How Qwen3.5's decoder takes turns, thinks and calls tools, whichever tower it is given."""

from foveal.prompt.processor import Processor, Thoughts


class Qwen35Chat(Processor):
    stop_tokens = ("<|im_end|>", "<|endoftext|>")
    turn_token = "<|im_start|>"
    thoughts = Thoughts("<think>", "</think>")
    call_syntax = "qwen"
    shown_tokens = ("<think>", "</think>", "<tool_call>", "</tool_call>")
