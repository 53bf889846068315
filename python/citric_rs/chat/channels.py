"""The control tokens of gpt-oss, whose reply is a run of messages.

    <|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.

Each has a header, which names its channel and perhaps a recipient. The prompt starts the first.
"""

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END)

FINAL_HEADER = f"{CHANNEL}final{MESSAGE}"
"""What stands before the answer."""

TOOL_PREFIX = "functions."
"""A call is a message whose recipient is this and the tool's name."""
