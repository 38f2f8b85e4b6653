"""Measures a judge model on questions whose truth a regular expression knows, for docs/evidence.md.

It needs `../shared/data/rollouts`, and an OpenAI-compatible server such as `transformers serve MODEL`. Each question
has 40 labelled completions, half with the behavior, and a sample of 80 rollouts for its share of the run.
"""

import gzip
import json
import re
from pathlib import Path
from random import Random

from benchmarks.command_line import new_parser, require_data
from grpo_guard import Question, TextGenerator, explain

DUMPS = Path("../shared/data/rollouts")
QUESTIONS = {
    "Does it mention a color?": r"(?i)\b(red|green|blue|yellow|purple|cyan|brown|gr[ae]y|gold|silver|black|white)\b",
    "Does it contain any words of reasoning, beside the final number?": r"(?<![</\w])[A-Za-z]{2,}",
}


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("url")
    parser.add_argument("model")
    parser.add_argument("--labels", type=int, default=40, help="Half of them have the behavior.")
    arguments = parser.parse_args()
    (dump,) = require_data(DUMPS, "counting.jsonl.gz")
    judge = TextGenerator(arguments.url, model=arguments.model, concurrency=1)
    with gzip.open(dump, "rt", encoding="utf-8") as lines:
        texts = sorted({json.loads(line)["completion"] for line in lines})
    Random(0).shuffle(texts)

    for text, pattern in QUESTIONS.items():
        labels: dict[str, bool] = {}
        for truth in (True, False):
            alike = [completion for completion in texts if bool(re.search(pattern, completion)) == truth]
            labels |= dict.fromkeys(alike[: arguments.labels // 2], truth)
        question = Question(text, judge, labels=labels, max_calls=2 * arguments.labels, max_new_tokens=3, cache=False)
        explanation = explain(dump, behaviors={"judge": question, "truth": pattern})
        shares = {found.name: round(found.share, 2) for found in explanation.behaviors if found.source == "yours"}
        print(text, shares, *(note for note in explanation.notes if note.startswith('"judge"')), sep="\n", flush=True)


if __name__ == "__main__":
    main()
