"""Text for real models, with one right continuation."""

import random
import re
from dataclasses import dataclass

CHARACTERS_PER_TOKEN = 3.4  # fewer than any tokenizer fits of these words, so a prompt never exceeds its length

_WHO = ["The baker", "A sailor", "The old teacher", "Her neighbour", "A young doctor", "The farmer", "His sister"]
_DID = ["walked to", "looked at", "wrote about", "painted", "spoke of", "came back from", "dreamed of", "cleaned"]
_WHAT = ["the harbour", "a quiet village", "the stone bridge", "an empty market", "the north road", "a small garden"]
_WHEN = ["in the morning", "before the rain", "after dinner", "last winter", "during the night", "on a warm day"]

SENTENCES = [
    "Seven amber lanterns drifted past the crooked mill while a patient otter counted copper spoons.",
    "My uncle keeps a violet accordion, two rusty anchors and a jar of pickled walnuts under the stairs.",
    "Nobody expected the timid librarian to juggle frozen pineapples beside the marble fountain on Tuesday.",
]
_QUESTIONS = {
    "english": (
        "Question: What is the capital of {}?\nAnswer:",
        [("Italy", "Rome"), ("Spain", "Madrid"), ("France", "Paris"), ("Japan", "Tokyo"), ("Egypt", "Cairo")],
    ),
    "korean": (
        "질문: {}의 수도는 어디입니까?\n답:",
        [("이탈리아", "로마"), ("영국", "런던"), ("대한민국", "서울"), ("일본", "도쿄"), ("프랑스", "파리")],
    ),
}


@dataclass(frozen=True)
class Cloze:
    """Plain text to be continued, which needs no chat template and gives a model no room to think first."""

    prompt: str
    answer: str

    @property
    def tokens(self) -> int:
        """A number of tokens that is enough for the answer: one holds a digit, or about three other bytes."""
        not_ascii = re.findall(r"[^ -~]", self.answer)
        return 4 + len(re.findall(rb"\d|[^\d]{1,3}", self.answer.encode())) + 2 * len(not_ascii)


def filler(tokens: float, generator: random.Random) -> str:
    text = ""
    while len(text) < tokens * CHARACTERS_PER_TOKEN - 60:
        text += " ".join(map(generator.choice, (_WHO, _DID, _WHAT, _WHEN))) + ". "
    return text


def copying(sentence: str) -> Cloze:
    first, rest = sentence.split(" ", 1)
    example = "Text: A red kite fell behind the barn.\nCopy: A red kite fell behind the barn."
    return Cloze(f"{example}\n\nText: {sentence}\nCopy: {first}", f" {rest}")


def needle(tokens: int, depth: float, seed: object) -> Cloze:
    generator = random.Random(f"needle {tokens} {depth} {seed}")
    code = "".join(generator.sample("123456789", 7))
    lead = "The secret code of the vault is"
    before, after = filler((tokens - 64) * depth, generator), filler((tokens - 64) * (1 - depth), generator)
    question = "\n\nQuestion: What is the secret code of the vault?\nAnswer: "
    return Cloze(f"{before}{lead} {code}. {after}{question}{lead}", f" {code}")


def questions(language: str) -> list[Cloze]:
    """Return questions on capitals. Each starts with two answered ones, which set the form of its answer."""
    template, pairs = _QUESTIONS[language]
    examples = "".join(f"{template.format(country)} {capital}\n\n" for country, capital in pairs[:2])
    return [Cloze(examples + template.format(country), f" {capital}") for country, capital in pairs[2:]]


def counting(tokens: int, seed: object) -> Cloze:
    """Return a count to continue, which any model knows for as long as one likes."""
    generator = random.Random(f"counting {seed}")
    start = generator.randrange(10, 30)
    numbers = [f" {number}," for number in range(start, start + 200)]
    return Cloze(f"{filler(tokens - 48, generator)}\n\nShe counted:{''.join(numbers[:6])}", "".join(numbers[6:]))


def counting_in_chat(tokens: int, count: int, seed: object) -> Cloze:
    """Ask for numbers that last `count` tokens. The answer is only their start, as a model may say something first."""
    generator = random.Random(f"counting {seed}")
    start = generator.randrange(10, 30)
    numbers = [str(number) for number in range(start, start + count // 2)]
    question = f"Repeat this sentence exactly: The numbers are {', '.join(numbers)}"
    return Cloze(f"{filler(tokens - 2 * count, generator)}\n\n{question}".lstrip(), " ".join(numbers[: count // 10]))


def openings() -> list[str]:
    """Return prompts that leave a model free to say what it likes."""
    generator = random.Random("openings")
    topics = ["The history of the bicycle begins", "To bake bread, first", "The water cycle is"]
    return [f"{filler(60, generator)}\n\n{topic}" for topic in topics]
