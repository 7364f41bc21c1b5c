"""Names and text for the open explorer. Any printable ASCII can occur, so a model must copy, not recall.

`english.txt` holds the 4,000 words that occur on the most pages of Python's documentation, commonest first. They give
the text English spelling. Other words are made up, by splicing two of them or from random letters.
"""

import re
import string
from collections.abc import Callable
from importlib.resources import files
from random import Random
from typing import Literal

from nextstate.envs.policy import WORDS

ENGLISH = files("nextstate.envs.terminal").joinpath("english.txt").read_text(encoding="utf-8").split()
_SHORT = [word for word in ENGLISH if len(word) <= 4][:250]
_LENGTHS = {"letters": 22, "short": 38, "any": 40}
"""The share of episodes, by the length of their words. Short names and lines give a model more turns for its tokens,
and the others teach it that they can be long."""
_EXTENSIONS = "md log csv py json sh conf yaml html js dat bak c ini xml tmp cfg css sql png".split()  # noqa: SIM905
_ALPHABETS = {range(0xE0, 0x100): 8, range(0x430, 0x450): 1, range(0x4E00, 0x9FA0): 2, range(0x1F600, 0x1F640): 1}
"""Accented Latin, Cyrillic, Chinese and emoji, with their weights. In UTF-8 they take two, three and four bytes."""
_NEEDS_NO_QUOTES = re.compile(r"[\w.,:=@%+/][\w.,:=@%+/-]*( [\w.,:=@%+/-]+)*")


class Writer:
    """Writes the names and text of one episode."""

    def __init__(self, random: Random, may_be_terse: bool = False) -> None:
        """With `may_be_terse`, some episodes keep to short words or to single letters."""
        self.random = random
        self._used: list[str] = []
        self._quote = self._any_quote()
        self._length = random.choices(list(_LENGTHS), list(_LENGTHS.values()))[0] if may_be_terse else "any"
        self._terse = self._length != "any"
        self.unusual: Literal["spaces", "letters"] | None = None
        """What many of the episode's names have: spaces, or letters outside ASCII."""

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def word(self) -> str:
        """In lower case. Some repeat within the episode, so that names and lines look alike."""
        random, draw = self.random, self.random.random()
        if draw < 0.06 and self._used:
            return random.choice(self._used)
        if self._length == "short" and draw < 0.85:
            word = random.choice(_SHORT)
        elif self._terse:
            word = "".join(random.choices(string.ascii_lowercase, k=random.choice([1, 1, 2])))
        elif draw < 0.5:
            word = ENGLISH[int(len(ENGLISH) * random.random() ** 2)]
        elif draw < 0.62:
            word = random.choice(WORDS)
        elif draw < 0.88:
            word = random.choice(ENGLISH)[: random.randint(2, 4)] + random.choice(WORDS)[-random.randint(1, 4) :]
        else:
            word = "".join(random.choices(string.ascii_lowercase, k=random.randint(1, 4)))
        if self.unusual == "letters" and self.chance(0.4):
            word = self._beyond_ascii(word)
        self._used.append(word)
        return word

    def _beyond_ascii(self, word: str) -> str:
        (alphabet,) = self.random.choices(list(_ALPHABETS), list(_ALPHABETS.values()))
        if alphabet.stop > 0x100:
            return "".join(map(chr, self.random.choices(alphabet, k=self.random.randint(1, 2))))
        place = self.random.randrange(len(word))
        return word[:place] + chr(self.random.choice(alphabet)) + word[place + 1 :]

    def cased(self) -> str:
        cases: list[Callable[[str], str]] = [str.lower, str.capitalize, str.upper]
        return self.random.choices(cases, [82, 13, 5])[0](self.word())

    def number(self) -> str:
        return str(self.random.randrange(10 ** self.random.choice([1, 1, 2, 2, 2, 3, 4])))

    def value(self) -> str:
        return self.random.choices([self.cased, self.number, lambda: self.word() + self.number()], [65, 25, 10])[0]()

    def stem(self) -> str:
        if self.unusual == "spaces" and self.chance(0.6):
            return f"{self.cased()} {self.value()}"
        draw = self.random.random()
        if self._length == "letters" and draw < 0.75:
            return self.word()
        if draw < 0.07:
            return self.random.choice(string.ascii_lowercase + "abcxyz123")
        if draw < 0.17:
            return self.word() + self.random.choice("__-") + self.value()
        return self.cased() + (str(self.random.randint(1, 3)) if draw < 0.24 else "")

    def extension(self) -> str:
        draw = self.random.random() * (0.7 if self._length == "letters" else 1)
        if draw < 0.62:
            return ".txt" if draw < 0.5 else ""
        if draw < 0.9:
            return "." + _EXTENSIONS[int(len(_EXTENSIONS) * self.random.random() ** 1.6)]
        return "." + self.word()[:4] + (self.number()[0] if self.chance(0.1) else "")

    def file_name(self) -> str:
        return "." + self.word() if self.chance(0.03) else self.stem() + self.extension()

    def look_alike(self, name: str) -> str:
        stem, dot, extension = name.partition(".")
        draw = self.random.random()
        if draw < 0.35 or not stem:
            return stem.rstrip(string.digits) + str(self.random.randint(1, 4)) + dot + extension
        if draw < 0.55:
            return stem + self.extension()
        if draw < 0.7:
            return name + self.random.choice([".bak", ".old", "." + self.word()[:4], ".1"])
        if draw < 0.87:
            return self.random.choice([f"{stem}_{self.word()}", f"{self.word()}_{stem}"]) + dot + extension
        return self.misspelt(stem) + dot + extension

    def misspelt(self, word: str) -> str:
        place = self.random.randrange(max(1, len(word) - 1))
        start, one, two, end = word[:place], word[place], word[place + 1 : place + 2], word[place + 2 :]
        return start + self.random.choice([two + one, two + one, one, one + one + two, one.swapcase() + two]) + end

    def variable(self) -> str:
        if self.chance(0.2):
            return self.random.choice("abcnxyzXYN")
        name = self.word() + ("_" + self.word() if self.chance(0.15) else "")
        return name.upper() if self.chance(0.55) else name

    def sentence(self) -> str:
        weights = [22, 48, 20, 6, 3, 1] if self._terse else [12, 42, 25, 12, 6, 3]
        count = self.random.choices([1, 2, 3, 4, 5, 6], weights)[0]
        words = [self.value() if self.chance(0.25) else self.word() for _ in range(count)]
        if self.chance(0.3):
            words[0] = words[0].capitalize()
        if self.chance(0.14):
            words[0] += self.random.choice([",", ",", ":", ":", "'s", "'t"])
        return " ".join(words) + (self.random.choice("..!!?,") if self.chance(0.16) else "")

    def symbols(self) -> str:
        """Something like code, an address or a version."""
        a, b, mark = self.word(), self.value(), self.random.choice(string.punctuation)
        marks = "".join(self.random.choices(string.punctuation + " ", k=self.random.randint(1, 3)))
        version = ".".join(self.number()[:2] for _ in range(self.random.randint(2, 4)))
        shapes = [f"{a}({b})", f"{a}('{b}')", f'{a}("{b}");', f"<{a}>{b}</{a}>", f'{{"{a}": {b}}}', f"{a} = {b}"]
        shapes += [f"# {b} {a}", f"{a}@{b}.{self.word()[:3]}", version, f"{a}{mark}{version}", f"/{a}/{b}"]
        shapes += [f"[{b}] {a}", f"{a}{mark}{b}", f"{a}{marks}{b}", f"{a} {mark} {b}{marks}", f"{mark} {a}"]
        shapes += [f"    {a} {b}"]
        return self.random.choice(shapes).rstrip()

    def style(self) -> Callable[[], str]:
        """What writes the lines of one file, which resemble each other."""
        stem, separator = self.word() + self.random.choice(["", " "]), self.random.choice(",,,: ")
        numbers, columns, sign = iter(range(1, 1000)), self.random.randint(2, 3), self.random.choice(["=", "=", ": "])
        styles: dict[Callable[[], str], float] = {
            self.sentence: 38,
            self.cased: {"letters": 150, "short": 36, "any": 24}[self._length],
            self.number: 6,
            self.symbols: 4 if self._terse else 13,
            lambda: f"{stem}{next(numbers)}": 5,
            lambda: separator.join(self.value() for _ in range(columns)): 8,
            lambda: self.cased() + sign + self.value(): 6,
        }
        return self.random.choices(list(styles), list(styles.values()))[0]

    def _any_quote(self) -> str:
        return self.random.choices(['"', "'", ""], [48, 17, 35])[0]

    def quoted(self, text: str) -> str:
        """As one argument of `echo`, mostly in the episode's own way of quoting."""
        quote = self._quote if self.chance(0.75) else self._any_quote()
        if not quote and _NEEDS_NO_QUOTES.fullmatch(text):
            return text
        if re.search(r'["$`\\]|!\S', text) or (quote == "'" and quote not in text):
            return "'" + text.replace("'", "") + "'"
        return f'"{text}"'
