"""How the texts that a teacher writes for itself begin.

Left alone, a small model writes about few things in one style, and a student fitted on that fails
elsewhere. So each text starts in one of many styles, on words drawn from the whole vocabulary.
"""

import random
import re

from transformers import PreTrainedTokenizerBase

# {Name} and {word} come from the vocabulary, {field} from FIELDS, and {year} and {n} are numbers.
PLAIN = {
    "reference": (
        "{Name} {Name} (born {n} March {year}) is a",
        "{Name} {Name} ({year} - {year}) was an",
        "The {Name} {Name} is a {word}",
        "{Name} is a town in the {Name} district of",
        "The Battle of {Name} was fought in {year} between",
        '"{Name} {Name}" is a song by',
        "{Name} is a {year} film directed by {Name}",
        "{Name} {word} is a species of",
        "History\n\nIn {year}, the {word} of {Name}",
        "In {field}, {word} refers to",
        "After the death of {Name} in {year}, his",
        "The {word} was built between {year} and",
        "{Name} is one of the",
        "{Name} was the first",
        "The history of {Name} begins",
        "Facts about {Name}:\n\n-",
        "The world's largest {word} is",
        "Among the best-known names in {field} are",
        "In {year}, the government of",
        "During the war, the {word}",
        "In the {year} season, {Name}",
        "The series was written by {Name}",
        "Reception\n\nOn its release, {Name}",
        "Scholars have argued that the {word}",
    ),
    "news": (
        "{Name}, {Name} (Reuters) - The {word}",
        "Police in {Name} said on Tuesday that",
        "{Name} {Name} scored {n} points as",
        "Shares of {Name} fell {n} percent after",
        '"We have never seen such {word}," said {Name}',
        "Critics praised {Name}'s {word}, although",
        "The storm reached {Name} on August {n}, with",
    ),
    "literature": (
        "Chapter {n}\n\n{Name} had never liked the {word}",
        '"Where is the {word}?" asked {Name}',
        "It was in the winter of {year} that I first",
        "ACT II. SCENE {n}.\n\n{NAME}:\nMy lord, the {word}",
        "O {word}, thou {word} of",
        "And {Name} said unto the",
    ),
    "informal": (
        "so i tried the {word} yesterday and",
        "Re: {word} {word} not working\n\nHi all,",
        "Dear {Name},\n\nThank you for the {word}",
        "{n}/10. This {word} is",
        "Q: What about {word}?\n{Name}: Well, you know,",
    ),
    "official": (
        "Section {n}. {Name}.\n\n(a) No person shall",
        "TERMS AND CONDITIONS\n\n{n}. The {word}",
        "Copyright (c) {year} {Name} {Name}\n\n",
        "{Name} v. {Name}, {n} U.S. {n} ({year}). The court",
        "This Agreement is made between {Name}",
        # Boilerplate, which a model knows by heart.
        "LICENSE\n\n{Name} {word}, version {n}\n\n",
        "/*\n * {word}.c\n *\n * Copyright {year} {Name} {Name}\n *\n *",
        "  {n}. Disclaimer.\n\n ",
    ),
    "technical": (
        "Abstract\n\nWe study the {word} of {word} in {field}",
        "Theorem {n}. Let $f$ be a {word}",
        "Problem {n}. {Name} has {n}",
        "NAME\n    {word} - {word}",
        "| {Name} | {word} | Year |\n|",
        "Ingredients:\n- {n} g {word}",
        "References\n\n1. {Name}, J. ({year}).",
    ),
    "code": (
        "import {word}\n\n\ndef {word}_{word}(",
        "class {Name}({Name}):\n    def",
        "#include <{word}.h>\n\nstatic int {word}_",
        "template <class {Name}>\nstruct {word}",
        "function {word}{Name}({word}) {{\n",
        "public class {Name}{Name} {{\n",
        '#!/bin/sh\n# {word}\nif [ "$',
        '<div class="{word}">\n',
        '{{"{word}": {n}, "',
        "SELECT {word}, COUNT(*) FROM",
    ),
    "other languages": (
        "{Name} est une",
        "{Name} ist ein",
        "En {year}, {Name} fue",
    ),
    "anything": ("{Name}", "{word}", "{word} {word}", "{Name} {word}, {word}", "{n} {word}"),
}

QUESTIONS = (
    "What is {word}?",
    "Who was {Name} {Name}?",
    "Where is {Name}, and what is it known for?",
    "Explain {word} to a child.",
    "What does {field} say about {word}?",
    "Give me {n} tips on {word}.",
    "Write a short story about {Name} and a {word}.",
    "Write a poem about {word}.",
    "Write an email to {Name} about the {word}.",
    "Write a Python function for {word} {word}.",
    "What is {n} times {n}? Show your steps.",
    "Compare {word} and {word}.",
    "What happened in {year}?",
    "I am worried about my {word}. What should I do?",
    "Ask me a question about {field}, and answer it.",
    "Hello! Can you help me with {field}?",
)

# The teacher completes a question that has a short answer. Nothing here names a subject's facts.
QUIZZES = (
    "General knowledge quiz: {field}\n\n{n}. ",
    "Easy trivia questions and answers about {field}\n\nQ: ",
    "A pub quiz on {Name} and {field}\n\nQuestion {n}: ",
    "Easy quiz questions for children: {field}\n\n{n}. ",
)
STEMS = (
    *("What is the", "What is the", "What", "Which", "Which", "Who", "Who was the"),
    *("Where", "When", "In which", "How many", "What do", "What is the name of the"),
)

# It also completes requests, since those with random words above are seldom what people ask.
FORUMS = (
    "Everyday questions that people ask an assistant\n\n{n}. ",
    "Advice column: readers' questions about daily life\n\nQ: ",
    "Frequently asked questions: {field} for beginners\n\n{n}. ",
    "Help forum: {word}\n\nQuestion: ",
)
REQUESTS = (
    *("How do I", "How do I", "How can I", "How does", "Why do", "Why is", "What should I"),
    *(
        "What is a good way to",
        "What are the",
        "Can you suggest",
        "Can you write",
        "Could you tell",
    ),
)

FIELDS = re.findall(
    r"\w+",
    """architecture art astronomy biology chemistry computing cooking economics engineering farming
    film geography geology history law linguistics mathematics medicine music philosophy physics
    politics psychology religion sport travel gaming warfare""",
)


def pieces_of(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Each token's text. It follows another, since some tokenizers drop a text's first space."""
    first = tokenizer.encode("a", add_special_tokens=False)[-1:]
    pairs = [first, *([*first, number] for number in range(len(tokenizer)))]
    lead, *texts = tokenizer.batch_decode(pairs, clean_up_tokenization_spaces=False)
    return [text.removeprefix(lead) for text in texts]


class Openings:
    """An endless supply of openings, which the seed decides."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, seed: int) -> None:
        self.random = random.Random(seed)
        pieces = [piece.strip() for piece in pieces_of(tokenizer)]
        self.words = [piece for piece in pieces if re.fullmatch(r"[a-z]{4,}", piece)] or FIELDS
        self.names = [piece for piece in pieces if re.fullmatch(r"[A-Z][a-z]{2,}", piece)] or FIELDS

    def plain(self, kind: str | None = None) -> str:
        styles = PLAIN[kind] if kind else [style for own in PLAIN.values() for style in own]
        return self.random.choice(styles).format_map(self)

    def question(self) -> str:
        return self.random.choice(QUESTIONS).format_map(self)

    def quiz(self) -> tuple[str, str]:
        """A heading, and a question's first words."""
        return self.random.choice(QUIZZES).format_map(self), self.random.choice(STEMS)

    def request(self) -> tuple[str, str]:
        """The same, for a question with a long answer."""
        return self.random.choice(FORUMS).format_map(self), self.random.choice(REQUESTS)

    def __getitem__(self, blank: str) -> object:
        """A fresh value for one blank of a template."""
        if blank in ("n", "year"):
            return self.random.randint(*((2, 28) if blank == "n" else (1500, 2020)))
        choices = {"word": self.words, "field": FIELDS}.get(blank, self.names)
        choice = self.random.choice(choices)
        return choice.upper() if blank.isupper() else choice
