"""Asks models short factual questions and everyday requests, and scores their greedy answers.

Nothing in the text that `shrink` has a teacher write is steered to these subjects.
"""

import re
from argparse import ArgumentParser
from collections.abc import Sequence

from hyperexpert.calibration.writing import Writer
from hyperexpert.cli.main import run
from hyperexpert.evaluation.damage import repeats
from hyperexpert.models.loading import load_model
from hyperexpert.models.running import running
from hyperexpert.pipeline.progress import Progress
from hyperexpert.pipeline.workspace import Workspace
from quality import QUESTIONS
from transformers import AutoTokenizer

FACT_TOKENS, ANSWER_TOKENS = 32, 128
FACTS = {  # And what a right answer has in it.
    "What is the capital of Japan?": "Tokyo",
    "What is the capital of Spain?": "Madrid",
    "What is the capital of Egypt?": "Cairo",
    "What is the capital of Canada?": "Ottawa",
    "What is the capital of Russia?": "Moscow",
    "What is the capital of Greece?": "Athens",
    "In which country is the Taj Mahal?": "India",
    "In which city is the Eiffel Tower?": "Paris",
    "On which continent is Kenya?": "Africa",
    "What is the largest ocean?": "Pacific",
    "What is the highest mountain on Earth?": "Everest",
    "Which river flows through London?": "Thames",
    "What language is spoken in Brazil?": "Portuguese",
    "What is the currency of Japan?": "yen",
    "Who wrote Romeo and Juliet?": "Shakespeare",
    "Who wrote Pride and Prejudice?": "Austen",
    "Who wrote the Harry Potter books?": "Rowling",
    "Who wrote the novel 1984?": "Orwell",
    "Who painted The Starry Night?": "Gogh",
    "Who developed the theory of relativity?": "Einstein",
    "Who proposed the theory of natural selection?": "Darwin",
    "Who was the first president of the United States?": "Washington",
    "Who was the first person to walk on the Moon?": "Armstrong",
    "Who invented the telephone?": "Bell",
    "Who founded Microsoft?": "Gates",
    "In which year did the Second World War end?": "1945",
    "In which year did the Titanic sink?": "1912",
    "Which planet is known as the Red Planet?": "Mars",
    "What is the largest planet in the solar system?": "Jupiter",
    "Which planet is closest to the Sun?": "Mercury",
    "What is the chemical symbol for gold?": "Au",
    "What is the chemical formula of water?": "H2O|H₂O",
    "Which gas do plants take in from the air?": "carbon dioxide|CO2",
    "Which organ pumps blood through the body?": "heart",
    "What is the hardest natural mineral?": "diamond",
    "What is the largest animal in the world?": "whale",
    "What is the fastest land animal?": "cheetah",
    "What do bees make from nectar?": "honey",
    "How many days are there in a week?": "7|seven",
    "How many sides does a triangle have?": "3|three",
    "How many legs does a spider have?": "8|eight",
    "What colour do you get by mixing blue and yellow?": "green",
    "What is the opposite of hot?": "cold",
    "Which fruit is wine made from?": "grapes?",
    "What is frozen water called?": "ice",
    "Which instrument has 88 keys?": "piano",
    "What does CPU stand for?": "central processing",
    "Which sport is played at Wimbledon?": "tennis",
}


def answers(writer: Writer, questions: Sequence[str], most: int) -> list[str]:
    return [writer.decode(e.ids[e.answer :]) for e in writer.answers("answers", questions, most)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="the teacher, and then the others")
    known = None
    for name in parser.parse_args(argv).models:
        model, tokenizer = load_model(name), AutoTokenizer.from_pretrained(name)
        with running(model):
            writer = Writer(model, tokenizer, 0, Workspace(Progress(quiet=True)))
            given = zip(FACTS.items(), answers(writer, list(FACTS), FACT_TOKENS), strict=True)
            right = {q for (q, key), text in given if re.search(rf"\b({key})\b", text, re.I)}
            share = repeats(answers(writer, QUESTIONS, ANSWER_TOKENS))
        known = right if known is None else known
        print(
            f"{name}: {len(right)} of {len(FACTS)} right, {len(right & known)} of the teacher's "
            f"{len(known)}; {share:.1%} of word triples repeat",
            flush=True,
        )


if __name__ == "__main__":
    run(main)
