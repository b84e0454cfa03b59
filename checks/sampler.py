"""Checks filtered logits against the processors of `transformers`. The tensor crate's tests feed it JSON lines."""

import json
import sys

import torch
import transformers as hf

cases = 0
for line in sys.stdin:
    (temperature, top_k, top_p, min_p, repetition, bias), history, logits, ours = json.loads(line)
    processors = [
        hf.SequenceBiasLogitsProcessor(bias),
        hf.RepetitionPenaltyLogitsProcessor(repetition),
        hf.TemperatureLogitsWarper(temperature),
        *([hf.TopKLogitsWarper(top_k)] if top_k else []),
        *([hf.TopPLogitsWarper(top_p)] if top_p < 1 else []),
        hf.MinPLogitsWarper(min_p),
    ]
    # In f32, dividing by the temperature can make a tie of two logits that differ.
    theirs = hf.LogitsProcessorList(processors)(torch.tensor([history]), torch.tensor([logits]).double()).float()
    # Infinities must match, so the kept sets are equal.
    torch.testing.assert_close(torch.tensor([ours]), theirs)
    cases += 1
sys.exit(0 if cases else "no case was given")
