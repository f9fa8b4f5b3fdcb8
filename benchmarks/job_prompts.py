"""Writes the prompts of two made-up jobs: NAME.jsonl to fit on, and NAME-test.jsonl with answers.

The two files share no name, place, product or sentence. Of each list below, every fourth entry is
for the test alone.
"""

import json
import random
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

FITTED, TESTED = 2000, 200

WORDS = {
    "first": """Anna Boris Chloe Dennis Elena Farid Grace Hana Irene Jamal Karen Leon Maya Nikolai
        Olga Paula Quentin Rosa Samuel Tomas Umar Vera Walter Yvonne Yusuf Zoe Arthur Brenda Carlos
        Diana Emil Felix George Hannah Ivan Jacob Kenji Laura Martin Noah Oscar Priya Rafael Simon
        Thomas Ursula Victor Wanda Amir Beatrice Colin Dylan Ethan Freya Gustav Henry Isaac Jasmine
        Kevin Linda""",
    "last": """Abbott Becker Castillo Duval Eriksen Fischer Gupta Holm Ibrahim Jensen Kowalski
        Lowe Murphy Nakamura Okafor Popov Quinn Rossi Schmidt Takeda Underwood Vargas Walsh Yates
        Zhang Anders Brennan Chatterjee Delgado Evans Ferreira Grant Horvat Ito Johansson Kaya
        Lindgren Moreau Novak Osborne Park Reyes Silva Tucker Vogel Weber Young Ziegler""",
    "city": """Oslo Madrid Denver Tunis Lisbon Osaka Dublin Ottawa Vienna Lima Sydney Berlin
        Seattle Cairo Munich Austin Warsaw Mumbai Geneva Quito Naples Seoul Glasgow Adelaide Zurich
        Manila Bristol Detroit Athens Jakarta Hamburg Delhi Porto Istanbul Calgary Rome Helsinki
        Bangkok Leeds Orlando""",
    "trade": """nurse baker pilot teacher plumber lawyer dentist farmer chemist painter
        librarian mechanic journalist carpenter designer waiter surgeon tailor banker gardener""",
    "thing": """kettle backpack lamp keyboard blender jacket tent printer mattress camera toaster
        bicycle speaker umbrella watch sofa charger suitcase heater monitor pan desk drill
        router""",
}
RECORDS = (
    "{name}, {age}, works as a {trade} in {city}.",
    "{name} is a {age}-year-old {trade} who lives in {city}.",
    "In {city} we met {name}, a {trade} aged {age}.",
    "Our new {trade}, {name}, is {age} and comes from {city}.",
    "My name is {name}. I am {age} years old and I live in {city}.",
    "At {age}, {name} is the best-known {trade} in {city}.",
    "{name} ({age}) has been a {trade} in {city} for years.",
    "A {trade} from {city}, {name}, turned {age} last week.",
    "The form was signed by {name}, age {age}, of {city}.",
    "{name} lives in {city}, is {age}, and trains as a {trade}.",
    "Yesterday {name}, who is {age}, opened a shop in {city}.",
    "Please welcome {name} from {city}, {age} years old and a {trade}.",
    "Resident of {city}: {name}, {trade}, {age} years.",
    "{name} has a flat in {city} and will be {age} until May.",
    "We hired {name}, a {age}-year-old based in {city}.",
    "The winner is {name}, {age}, who calls {city} home.",
)
EXTRACTING = "Copy the person's name, age and city from the text into JSON."
EXTRACTED = (
    ("Mary Cole is 34 and lives in Paris.", ("Mary Cole", 34, "Paris")),
    ("A cook in Tokyo, Ben Ford, is now 51.", ("Ben Ford", 51, "Tokyo")),
)
PRAISE = """I love this {thing}.|The {thing} works perfectly.|An excellent {thing} for the price.
    |This {thing} is wonderful.|Best {thing} I have ever owned.|I am very happy with the {thing}.
    |The {thing} is sturdy and looks great.|I would gladly buy this {thing} again.
    |What a fantastic {thing}!|The {thing} exceeded my expectations.|A really good {thing}.
    |My family adores the {thing}.|I highly recommend this {thing}.|The {thing} is a joy to use.
    |Superb {thing}, and well made.|I am so pleased with my new {thing}.|The {thing} is amazing.
    |Five stars for this {thing}.|The {thing} has been reliable and easy to use.
    |A beautiful {thing} of great quality.|This {thing} was worth every penny.
    |I am delighted with the {thing}.|The {thing} does its job brilliantly.
    |Such a nice {thing}, thank you!|I am impressed by this {thing}.|The {thing} is just perfect.
    |A lovely {thing} that I use every day.|Great value, and the {thing} feels solid.
    |I could not ask for a better {thing}.|The {thing} is comfortable and handy.
    |An awesome {thing} all round.|I really like the {thing}, it is very good."""
BLAME = """I hate this {thing}.|The {thing} broke after two days.|A terrible {thing} at any price.
    |This {thing} is awful.|Worst {thing} I have ever owned.|I am very unhappy with the {thing}.
    |The {thing} is flimsy and looks cheap.|I will never buy this {thing} again.
    |What a useless {thing}!|The {thing} was a big disappointment.|A really bad {thing}.
    |The {thing} stopped working, so I returned it.|Do not buy this {thing}.
    |The {thing} is a pain to use.|Poor {thing}, and badly made.|I regret buying the {thing}.
    |The {thing} is horrible.|One star for this {thing}.|The {thing} was faulty from day one.
    |An ugly {thing} of poor quality.|This {thing} was a waste of money.
    |I am annoyed with the {thing}.|The {thing} fails at its one job.
    |Such a bad {thing}, I want a refund!|I am disgusted by this {thing}.|The {thing} is just junk.
    |A dreadful {thing} that I threw away.|Overpriced, and the {thing} arrived damaged.
    |I cannot think of a worse {thing}.|The {thing} is noisy and unreliable.
    |A lousy {thing} all round.|I really dislike the {thing}, it is very bad."""
ASIDES = """I ordered it in March.|It came on a Tuesday.|{first} told me about it.
    |We live in {city}.|It was a gift from {first}.|I got the blue one.
    |I found it in a shop in {city}.|I have had it for a month.|This is my second order.
    |I am a {trade}.|The box was brown.|{first} and I share it."""
CLASSIFYING = """Say whether each review is positive or negative.

Review: A splendid chair, I enjoy it a lot.
Sentiment: positive

Review: The clock is rubbish and fell apart.
Sentiment: negative

Review: These shoes are terrific. I wear them to work.
Sentiment: positive

Review: My aunt sent it. Sadly the fan was defective.
Sentiment: negative

Review: """


class Source:
    """Random entries from one side of the lists. As a mapping, it fills a sentence's blanks."""

    def __init__(self, *, for_test: bool) -> None:
        self.for_test, self.random = for_test, random.Random(for_test)

    def pick(self, entries: Sequence[str]) -> str:
        own = [entry for n, entry in enumerate(entries) if (n % 4 == 3) == self.for_test]
        return self.random.choice(own).strip()

    def __getitem__(self, kind: str) -> str:
        return self.pick(WORDS[kind].split())


def _as_json(fields: tuple[str, int, str]) -> str:
    return json.dumps(dict(zip(("name", "age", "city"), fields, strict=True)))


def extraction(source: Source) -> tuple[dict[str, Any], str]:
    name, age = f"{source['first']} {source['last']}", source.random.randint(18, 79)
    city, turns = source["city"], [("system", EXTRACTING)]
    for text, fields in EXTRACTED:
        turns += [("user", text), ("assistant", _as_json(fields))]
    text = source.pick(RECORDS).format(name=name, age=age, city=city, trade=source["trade"])
    messages = [{"role": role, "content": own} for role, own in [*turns, ("user", text)]]
    return {"messages": messages}, _as_json((name, age, city))


def classification(source: Source) -> tuple[dict[str, Any], str]:
    label, opinions = source.random.choice([("positive", PRAISE), ("negative", BLAME)])
    sentences = [source.pick(own.split("|")).format_map(source) for own in (opinions, ASIDES)]
    source.random.shuffle(sentences)
    return {"prompt": f"{CLASSIFYING}{' '.join(sentences)}\nSentiment:"}, label


JOBS: list[Callable[[Source], tuple[dict[str, Any], str]]] = [extraction, classification]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for job in JOBS:
        fitting, testing = Source(for_test=False), Source(for_test=True)
        fitted = [job(fitting)[0] for _ in range(FITTED)]
        tested = [own | {"right": right} for own, right in (job(testing) for _ in range(TESTED))]
        for name, records in {job.__name__: fitted, f"{job.__name__}-test": tested}.items():
            lines = "".join(json.dumps(record) + "\n" for record in records)
            (folder / f"{name}.jsonl").write_text(lines, encoding="utf-8")


if __name__ == "__main__":
    main()
