"""Embed sentences with all-MiniLM-L6-v2 through the daemon, and print how like the first each of them is."""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

from nnservice import Client

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256


def tokenize(sentences):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    encoded = tokenizer.encode_batch(sentences, padding=Padding(), truncation=Truncation(MAX_TOKENS))
    return {
        "input_ids": np.array([each.ids for each in encoded]),
        "attention_mask": np.array([each.attention_mask for each in encoded]),
        "token_type_ids": np.array([each.type_ids for each in encoded]),
    }


def embed(model, sentences):
    """A unit vector for each sentence: the direction of the mean of its tokens' states."""
    inputs = tokenize(sentences)
    states = model.run(inputs)["last_hidden_state"]
    sums = (states * inputs["attention_mask"][..., None].astype(states.dtype)).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", help="unix:PATH or HOST:PORT")
    parser.add_argument("sentences", nargs="+")
    args = parser.parse_args()
    with Client(args.target) as client:
        vectors = embed(client.prepare(hf_hub_download(REPOSITORY, "onnx/model.onnx")), args.sentences)
    for similarity, sentence in zip(vectors @ vectors[0], args.sentences, strict=True):
        print(f"{similarity:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
