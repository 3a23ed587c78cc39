"""Loads a pretrained BERT encoder into numflow's layers, and compares sentences with it.

It downloads sentence-transformers' all-MiniLM-L6-v2, and needs huggingface_hub and tokenizers.
"""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import numflow as nf
from numflow import nn

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS, POSITIONS, WIDTH, HEADS, BLOCKS, EPS = 30522, 512, 384, 12, 6, 1e-12
SENTENCES = "A dog runs on the beach.", "A puppy plays by the sea.", "Interest rates rose again."


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiHeadAttention(HEADS)
        self.up, self.down = nn.Dense(4 * WIDTH), nn.Dense(WIDTH)
        self.first_norm, self.second_norm = nn.LayerNorm(eps=EPS), nn.LayerNorm(eps=EPS)

    def call(self, x, is_token):
        x = self.first_norm(x + self.attention(x, key_mask=is_token))
        return self.second_norm(x + self.down(nn.gelu(self.up(x))))


class Encoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(TOKENS, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        self.norm, self.blocks = nn.LayerNorm(eps=EPS), [Block() for _ in range(BLOCKS)]

    def call(self, ids):
        x = self.norm(self.words(ids) + self.places(nf.arange(nf.shape(ids)[1])))
        for block in self.blocks:
            x = block(x, ids != 0)
        return x

    def from_pytorch(self, file):
        """The variables' values. PyTorch's weights are transposed, and its q, k and v are apart."""

        def layer(ours, *theirs):
            weight, bias = (
                np.concatenate([file[f"{name}.{role}"] for name in theirs])
                for role in ("weight", "bias")
            )
            return {ours.variables[0]: weight.T, ours.bias: bias}

        table = "embeddings.{}_embeddings.weight".format
        values = layer(self.norm, "embeddings.LayerNorm")
        values[self.words.weights] = file[table("word")]
        # Every token is of the first type, so that type's vector joins those of the positions.
        values[self.places.weights] = file[table("position")] + file[table("token_type")][0]
        for number, block in enumerate(self.blocks):
            at = f"encoder.layer.{number}"
            parts = (f"{at}.attention.self.{part}" for part in ("query", "key", "value"))
            values |= layer(block.attention, *parts)
            values |= layer(block.attention.output, f"{at}.attention.output.dense")
            values |= layer(block.first_norm, f"{at}.attention.output.LayerNorm")
            values |= layer(block.up, f"{at}.intermediate.dense")
            values |= layer(block.down, f"{at}.output.dense")
            values |= layer(block.second_norm, f"{at}.output.LayerNorm")
        return values


def encode(sentences):
    """The sentences' token ids, a vector for each token, and a unit vector for each sentence."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    given = np.array([x.ids for x in tokenizer.encode_batch(list(sentences))])
    with nf.Graph() as graph:
        ids, encoder = nf.placeholder("int64", [None, None]), Encoder()
        tokens = encoder(ids)
        total = nf.sum(nf.where(ids[..., None] != 0, tokens, 0), 1)
        vectors = total / nf.linalg.vector_norm(total, axis=1, keepdims=True)
    with nf.Session(graph) as session:
        path = hf_hub_download(REPOSITORY, "model.safetensors")
        session.restore(path, convert=encoder.from_pytorch)
        return given, *session.run([tokens, vectors], {ids: given})


if __name__ == "__main__":
    *_, vectors = encode(SENTENCES)
    for sentence, similarity in zip(SENTENCES, vectors @ vectors[0], strict=True):
        print(f"{similarity:5.2f}  {sentence}")
