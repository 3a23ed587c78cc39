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


def test_greedy_texts_are_the_references_for_padded_prompts_and_stop_at_the_end_token():
    example = runpy.run_path(str(EXAMPLE))
    reference = transformers.GPT2LMHeadModel.from_pretrained(example["REPOSITORY"]).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(example["REPOSITORY"])
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    prompts = ["The ferry left at dawn, and by noon we", "Follow us on Twitter @nytimes."]
    given = tokenizer(prompts, padding=True, return_tensors="pt")
    expected = reference.generate(**given, max_new_tokens=12, do_sample=False)[:, -12:].numpy()
    with nf.Graph(seed=0) as graph:
        ids, real = nf.constant(given.input_ids.numpy()), given.attention_mask.numpy() == 1
        texts = example["generate"](example["Gpt2"](), ids, real, 12, lambda x: x.argmax(-1))
    with nf.Session(graph) as session:
        example["load"](session)
        np.testing.assert_array_equal(session.run(texts), expected)
    assert (expected[:, -2] == example["END"]).tolist() == [False, True]


def test_fine_tuning_lowers_the_held_out_loss():
    output = output_of(sys.executable, EXAMPLE)
    before, after = map(float, re.findall(r"Held-out loss \w+: ([\d.]+)", output))
    assert after < before - 0.2
    assert len(re.findall(r"^Sample: .{40}", output, re.MULTILINE | re.DOTALL)) == 2
