"""The sentence encoder example against the transformers library. It downloads the model."""

import runpy

import numpy as np
import torch
import transformers
from support import ROOT


def test_the_converted_encoder_gives_the_references_vectors():
    example = runpy.run_path(str(ROOT / "examples" / "sentence_encoder.py"))
    ids, tokens, vectors = example["encode"](example["SENTENCES"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(example["REPOSITORY"])
    given = tokenizer(list(example["SENTENCES"]), padding=True, return_tensors="pt")
    with torch.no_grad():
        model = transformers.AutoModel.from_pretrained(example["REPOSITORY"]).eval()
        expected = model(**given).last_hidden_state.numpy()
    np.testing.assert_array_equal(ids, given.input_ids)
    assert (ids == 0).any()
    print(error := np.abs(tokens - expected)[ids != 0].max())
    assert error < 1e-4
    assert vectors[0] @ vectors[1] > vectors[0] @ vectors[2] + 0.3
