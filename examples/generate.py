"""Continue a text with distilgpt2. The prompt is read once, and each continuation is a fork of its stream."""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from nnservice import Client

REPOSITORY = "distilbert/distilgpt2"
END_OF_TEXT, MAX_TOKENS = 50256, 1024


def continuations(model, prompt, count, length):
    """Lists of tokens. Each begins with one of the likeliest, and then always takes the best."""
    with model.stream() as shared:
        logits = shared.run({"input_ids": [prompt]})["logits"][0]
        for first in np.argsort(-logits)[:count].tolist():
            with shared.fork() as stream:
                tokens = [first]
                while len(tokens) < min(length, MAX_TOKENS - len(prompt)) and tokens[-1] != END_OF_TEXT:
                    tokens.append(int(stream.run({"input_ids": [tokens[-1:]]})["logits"].argmax()))
                yield tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", help="unix:PATH or HOST:PORT")
    parser.add_argument("model", help="distilgpt2.onnx, from benchmarks/export.py")
    parser.add_argument("prompt")
    args = parser.parse_args()
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    prompt = list(tokenizer.encode(args.prompt).ids) or [END_OF_TEXT]
    with Client(args.target) as client:
        for tokens in continuations(client.prepare(args.model, state="auto"), prompt, count=3, length=16):
            print(repr(args.prompt + tokenizer.decode(tokens)))


if __name__ == "__main__":
    main()
