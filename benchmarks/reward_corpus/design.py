"""The two thirds of the corpus that the probes may be designed on."""

from benchmarks.reward_corpus import design_choice, design_json, design_maths, design_text

CASES = [*design_maths.CASES, *design_choice.CASES, *design_json.CASES, *design_text.CASES]
