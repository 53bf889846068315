"""Chat templates for models whose files bring none, or a wrong one."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from citric_rs.text.tokenizer import Tokenizer

# Gemma 3 has no system role: that message opens the first user turn.
GEMMA_3 = r"""
{%- set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}
{%- for message in (messages[1:] if system else messages) %}
    {{- '<start_of_turn>' + ('model' if message.role == 'assistant' else message.role) + '\n' }}
    {{- (system if loop.first else '') + message.content + '<end_of_turn>\n' }}
{%- else %}
    {{- raise_exception('a system message needs a user message after it') }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""

GEMMA_4 = r"""
{%- for message in messages %}
    {{- '<|turn>' + ('model' if message.role == 'assistant' else message.role) + '\n' }}
    {{- message.content + '<turn|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|turn>model\n' }}{% endif %}"""

BITNET_2B4T = r"""
{%- for message in messages %}
    {{- message.role.capitalize() + ': ' + message.content.strip() + '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant: ' }}{% endif %}"""


def choose(tokenizer: "Tokenizer", gguf_architecture: str = "") -> str | None:
    """The template to chat with. None for a model that only continues text."""
    # The template inside Microsoft's GGUF file is not the one that 2B4T was trained on.
    if gguf_architecture.startswith("bitnet") and "<|eot_id|>" in tokenizer:
        return BITNET_2B4T
    if tokenizer.chat_template:
        return tokenizer.chat_template
    # Citric downloads Gemma's tokenizer.json without the files that hold the template.
    if "<|turn>" in tokenizer:
        return GEMMA_4
    if "<start_of_turn>" in tokenizer:
        return GEMMA_3
    return None


def is_borrowed(template: str, tokenizer: "Tokenizer") -> bool:
    """Whether `choose` went by the vocabulary alone, which a base model shares with chat models."""
    return not tokenizer.chat_template and template != BITNET_2B4T
