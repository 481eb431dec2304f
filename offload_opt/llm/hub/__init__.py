"""Models as Hugging Face stores them, in a folder or on the Hub.

    repository -> pretrained (config, tokenizer) -> stored (tensors) -> loading -> parameters
    parameters -> export -> destination

`model_files` joins these for a training loop of the user's own.
"""
