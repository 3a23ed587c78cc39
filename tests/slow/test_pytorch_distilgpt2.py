"""The distilgpt2 example against the transformers library. It downloads the model."""

import re
import runpy
import sys

import numpy as np
import torch
import transformers
from support import ROOT, output_of

import numflow as nf

EXAMPLE = ROOT / "examples" / "distilgpt2.py"


def test_the_logits_are_within_a_thousandth_of_the_references():
    example = runpy.run_path(str(EXAMPLE))
    reference = transformers.GPT2LMHeadModel.from_pretrained(example["REPOSITORY"]).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(example["REPOSITORY"])
    sentence = tokenizer("The ferry left at dawn, and by noon we had lost sight of the coast.")
    noise = np.random.default_rng(0).integers(0, example["TOKENS"], (2, 100))
    with nf.Graph(seed=0) as graph:
        ids = nf.placeholder("int64", [None, None])
        logits = example["Gpt2"]()(ids)
    with nf.Session(graph) as session, torch.no_grad():
        example["load"](session)
        for given in np.array([sentence.input_ids]), noise:
            expected = reference(torch.from_numpy(given)).logits.numpy()
            error = np.abs(session.run(logits, {ids: given}) - expected).max()
            print(f"The largest difference is {error:.1e}.")
            assert error < 1e-3


def test_fine_tuning_lowers_the_held_out_loss():
    output = output_of(sys.executable, EXAMPLE)
    before, after = map(float, re.findall(r"Held-out loss \w+: ([\d.]+)", output))
    assert after < before - 0.2
