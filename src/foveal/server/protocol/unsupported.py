"""Fields by which other servers, or other routes, let a request change its answer, and what to send instead.

An entry counts only where a body does not declare that name itself.
"""

from foveal.options.sampling import SamplingParams
from foveal.options.unknown_fields import Unsupported, instead

_SAMPLE = "Send temperature, top_p, top_k or min_p."
_SEVERAL = "Send n, and choose among the answers by their logprobs."
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens")

OF_SAMPLING = {
    **instead(_SAMPLE, "top_a", "mirostat", "mirostat_mode", "xtc_probability", "dynatemp_range"),
    **dict.fromkeys(("typical_p", "tfs", "tfs_z"), Unsupported(_SAMPLE, (1,))),
    "do_sample": Unsupported("Send a temperature of 0.", (True,)),
    "use_beam_search": Unsupported(_SEVERAL),
    **dict.fromkeys(("best_of", "num_beams"), Unsupported(_SEVERAL, (1,))),
    "repeat_penalty": Unsupported("Send repetition_penalty.", (1,)),
    **instead("Send no_repeat_ngram_size in vllm_xargs.", "no_repeat_ngram_size", "dry_multiplier"),
    **instead("Send logit_bias or bad_words.", "logits_processors", "bad_words_ids", "watermarking"),
    **instead("Send logit_bias or bad_words.", "custom_logit_processor"),
    **instead("Send include_stop_str_in_output.", "no_stop_trim"),
    "sampling_seed": Unsupported("Send seed.", ()),
    **instead("Send stop.", "stop_sequences", "stop_regex"),
    **instead("Send min_tokens.", "min_new_tokens"),
    **instead("Send structured_outputs.", "json_schema", "regex", "ebnf", "grammar", "structural_tag"),
    **instead("Send structured_outputs.", "response_format", "format", "guided_whitespace_pattern"),
    **instead("Ask for the logprobs of the likeliest tokens.", "logprob_token_ids"),
    **instead("Send thinking_token_budget.", "thinking_budget", "thinking_budget_tokens"),
    **instead("Send its fields beside the others.", "options", "sampling_params"),
}
OF_ANY_PROMPT = {
    **instead("Send its fields beside the others.", "extra_body"),
    **instead("Send a loaded adapter's name as model.", "lora_path", "lora_request"),
    **instead("Send token ids, or image_embeds parts in messages.", "prompt_embeds", "input_embeds"),
    **instead("Send media in content parts of messages.", "images", "image_data", "video_data"),
    **instead("Send media in content parts of messages.", "multi_modal_data"),
    **instead("Send it in mm_processor_kwargs.", "min_pixels", "max_pixels", "fps", "num_frames"),
    **instead("No model here takes or makes sound. Send text.", "audio", "audio_data"),
}
OF_A_CONVERSATION = {
    **instead("Send a system message.", "system", "instructions"),
    **instead("Send tools and tool_choice.", "functions", "function_call"),
    "web_search_options": Unsupported("Offer a function in tools, and search when it is called.", ()),
    **instead("Nothing is stored. Send the whole conversation.", "previous_response_id", "conversation"),
}
OF_A_RAW_PROMPT = instead("Send the request to /v1/chat/completions.", "messages", "tools", "chat_template")


def limits_other_than(field: str) -> dict[str, Unsupported]:
    return dict.fromkeys((*_LIMITS, "n_predict", "num_predict"), Unsupported(f"Send {field}.", (-1,)))


def sampling_options_outside(field: str) -> dict[str, Unsupported]:
    return dict.fromkeys((*SamplingParams._options, *_LIMITS), Unsupported(f"Send it in {field}.", ()))
