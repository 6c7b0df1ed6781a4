"""A tokenizer of bytes with a real model's chat template and special tokens. TRL installs the templates."""

from importlib.metadata import distribution

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

# By template: its first token, the one that ends a turn, and its other special tokens.
FAMILIES = {
    "qwen3": (None, "<|im_end|>", "<|im_start|>"),
    "qwen3_5_think": (None, "<|im_end|>", "<|im_start|>"),
    "smollm2": (None, "<|im_end|>", "<|im_start|>"),
    "llama3_1": ("<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|> <|end_header_id|> <|eom_id|> <|python_tag|>"),
    "gemma3": ("<bos>", "<end_of_turn>", "<start_of_turn>"),
    "gptoss": (None, "<|return|>", "<|start|> <|end|> <|message|> <|channel|> <|call|>"),
    "mistral": ("<s>", "</s>", "[INST] [/INST]"),
    "mistral_medium_3_5": ("<s>", "</s>", "[INST] [/INST] [TOOL_CALLS] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS]"),
    "gemma4": ("<bos>", "<turn|>", '<|turn> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>'),
}
# For their formats of a call.
CALLERS = {
    "lfm2": ("<|startoftext|>", "<|im_end|>", "<|im_start|> <|tool_call_start|> <|tool_call_end|>"),
    "lfm2_2_5": ("<|startoftext|>", "<|im_end|>", "<|im_start|> <|tool_call_start|> <|tool_call_end|>"),
    "lfm2_2_5_v3": ("<|startoftext|>", "<|im_end|>", "<|im_start|> <|tool_call_start|> <|tool_call_end|>"),
    "glm4moe": (None, "<|user|>", "[gMASK] <sop> <|system|> <|assistant|> <|observation|>"),
    "glm4_7": (None, "<|user|>", "[gMASK] <sop> <|system|> <|assistant|> <|observation|>"),
    "olmo3_instruct": (None, "<|endoftext|>", "<|im_start|> <|im_end|>"),
    "nemotron_3_nano": (None, "<|im_end|>", "<|im_start|>"),
    "muse_glimmer": ("<|begin_of_text|>", "<|eot|>", "<|start|> <|message|> <|eom|>"),
}


def real_tokenizer(family):
    first, last, others = (FAMILIES | CALLERS)[family]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({character: i for i, character in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token=first, eos_token=last, pad_token="<pad>")
    tokenizer.add_tokens(others.split(), special_tokens=True)
    tokenizer.chat_template = distribution("trl").locate_file(f"trl/chat_templates/{family}.jinja").read_text()
    return tokenizer
