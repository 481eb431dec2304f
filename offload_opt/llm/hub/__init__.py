"""Models as Hugging Face stores them, in a folder or on the Hub.

    pretrained (config, tokenizer) -> stored (tensors) -> loading (parameters) -> export

`model_files` joins these for a training loop of the user's own.
"""
