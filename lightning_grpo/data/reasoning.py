"""The ways in which models mark their reasoning. All are read as `<think>` and `</think>`."""

import re

# Magistral, Gemma 4, Seed-OSS, Command A, Kimi-VL and Apertus.
_TAGS = {
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "◁think▷": "◁/think▷",
    "<|inner_prefix|>": "<|inner_suffix|>",
}
_AROUND_A_REPLY = re.compile(r"<\|(?:START|END)_RESPONSE\|>")
# gpt-oss writes messages to channels, and only the final channel holds its answer.
_CHANNEL = re.compile(r"<\|channel\|>(\w*)(?:[^<]|<\|constrain\|>)*(?:<\|message\|>)?")
_BETWEEN_CHANNELS = re.compile(r"<\|start\|>assistant|<\|end\|>|<\|return\|>|</?think>")


def with_think_tags(text: str) -> str:
    """The text, with any model's marks for reasoning replaced by `<think>` and `</think>`."""
    if "<|channel|>" in text:
        text = _BETWEEN_CHANNELS.sub("", text)
        return _CHANNEL.sub(lambda header: "</think>" if header[1] == "final" else "<think>", text)
    for opening, closing in _TAGS.items():
        text = text.replace(opening, "<think>").replace(closing, "</think>")
    return _AROUND_A_REPLY.sub("", text)


def opened_reasoning(prompt: str) -> str:
    """The end of a prompt whose template has opened the model's reasoning, or else nothing."""
    for opening in ("<think>", "<|channel|>analysis<|message|>", *_TAGS):
        if prompt.rstrip().endswith(opening):
            return prompt[prompt.rfind(opening) :]
    return ""


def after_reasoning(completion: str, prefill: object = "") -> str:
    """What follows the reasoning: nothing, while that is still open. The prefill may have opened it."""
    _, closed, answer = with_think_tags(completion).rpartition("</think>")
    opened_by_prefill = "<think>" in with_think_tags(str(prefill)).rpartition("</think>")[2]
    if "<think>" in answer or (opened_by_prefill and not closed):
        return ""
    return answer
