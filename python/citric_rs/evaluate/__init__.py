"""What a model's weights are worth: perplexity, divergence from another model, and task scores."""

# QTEA's zero-shot tasks: the folder of each in lm-eval, and the name of its file under --data-dir.
SEVEN_TASKS = {
    "piqa": ("piqa", "piqa-validation"),
    "arc_easy": ("arc", "arc-easy-test"),
    "arc_challenge": ("arc", "arc-challenge-test"),
    "hellaswag": ("hellaswag", "hellaswag-validation"),
    "winogrande": ("winogrande", "winogrande-validation"),
    "openbookqa": ("openbookqa", "openbookqa-test"),
    "boolq": ("super_glue/boolq", "boolq-validation"),
}
