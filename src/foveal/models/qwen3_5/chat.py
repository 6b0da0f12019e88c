"""How Qwen3.5's decoder takes turns, thinks and calls tools, whichever tower it is given."""

from foveal.prompt.processor import Processor


class Qwen35Chat(Processor):
    stop_tokens = ("<|im_end|>", "<|endoftext|>")
    turn_token = "<|im_start|>"
    reasoning_parser = "qwen3"
    tool_call_parser = "qwen3_xml"
    shown_tokens = ("<think>", "</think>", "<tool_call>", "</tool_call>")
