"""The paper's tasks and three more. Each writes its examples on the fly."""

import random
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from nanocope.cli.errors import require
from nanocope.data.loader import Tokens, open_dataset
from nanocope.tasks.task import Example, Task
from nanocope.training.feeding import TaskOptions


class FlipFlop(Task):
    """Write, ignore or read, each with a bit. The bit of a read repeats that of the last write."""

    words = ["w", "i", "r", "0", "1"]
    splits = {"id": 0.8, "sparse": 0.98, "dense": 0.1}  # the chance of an ignore

    def __init__(self, options: TaskOptions, dataset: str) -> None:
        require(options.task_size >= 4, f"flipflop needs a task_size of 4 or more, not {options.task_size}")
        self.options, self.longest = options, options.task_size

    def example(self, rng: random.Random, split: str, size: int) -> Example:
        ignore, example, memory = self.setting(split), [], ""
        middle = rng.choices("iwr", [2 * ignore, 1 - ignore, 1 - ignore], k=size // 2 - 2)
        for op, bit in zip(["w", *middle, "r"], rng.choices("01", k=size // 2), strict=True):
            memory = bit if op == "w" else memory
            example += [(op, False), (memory, True) if op == "r" else (bit, False)]
        return example


class SelectiveCopy(Task):
    """Repeat the letters without the blanks between them."""

    words = [*"ABCDEFGHIJKLMNOP", ".", "|"]
    splits = {"id": 1, "dense": 0.5, "sparse": 2}  # blanks per letter

    def __init__(self, options: TaskOptions, dataset: str) -> None:
        self.options, self.longest = options, 4 * options.task_size + 1

    @property
    def longest_trained(self) -> int:
        return 3 * self.options.task_size + 1

    def example(self, rng: random.Random, split: str, size: int) -> Example:
        text = rng.choices(self.words[:16], k=size) + ["."] * int(size * self.setting(split))
        rng.shuffle(text)
        return [(word, False) for word in [*text, "|"]] + [(word, True) for word in text if word != "."]


class Counting(Task):
    """Run a program of resets, increments and passes, one token each, and print one variable."""

    splits = {"id": 1, "longer": 2, "shorter": 0.2}  # times the weight of pass

    def __init__(self, options: TaskOptions, dataset: str) -> None:
        require(1 <= options.task_variables <= 5, f"task_variables must be 1 to 5, not {options.task_variables}")
        self.options, self.names = options, "abcde"[: options.task_variables]
        self.longest = max(options.task_size, len(self.names)) + 2
        forms = "{}=0", "{}++", "print({})"
        self.words = ["pass", *(form.format(name) for name in self.names for form in forms), *map(str, range(11))]

    def example(self, rng: random.Random, split: str, size: int) -> Example:
        values = dict.fromkeys(self.names, 0)
        program = [f"{name}=0" for name in values]
        weights = 1, 7, self.options.task_pass * self.setting(split) * size / self.options.task_size
        for op in rng.choices(("=0", "++", "pass"), weights, k=rng.randint(0, max(0, size - len(values)))):
            name = rng.choice(self.names) if op != "pass" else ""
            if not name or (op == "++" and values[name] == 10):
                program.append("pass")
            else:
                values[name] = values[name] + 1 if op == "++" else 0
                program.append(name + op)
        name = rng.choice(self.names)
        return [(word, False) for word in [*program, f"print({name})"]] + [(str(values[name]), True)]


class WordCount(Task):
    """Real sentences, then questions: how often does this word occur in the k-th sentence from the end?"""

    splits = {"id": range(3, 11), "longer": range(11, 21)}  # words in a sentence
    questions, smallest = 8, 1

    def __init__(self, options: TaskOptions, dataset: str) -> None:
        self.options, self.longest = options, 21 * options.task_size + 3 * self.questions
        train, held_out = map(sentences, texts(dataset))
        common = [word for word, _ in Counter(w for sentence in train for w in sentence).most_common(32)]
        back = [f"-{k}:" for k in range(1, options.task_size + 1)]
        self.words = [".", "_", *back, *map(str, range(21)), *common]
        known, self.pools = set(common), {}
        for split in "train", "val", *self.splits:  # the validation and the reported sentences are disjoint
            pool = train if split == "train" else held_out[split == "val" :: 2]
            fitting = (s for s in pool if len(s) in self.setting(split) and known.intersection(s))
            self.pools[split] = [[word if word in known else "_" for word in s] for s in fitting]
            require(self.pools[split], f"dataset={dataset} has no sentences for the {split} split; use more prose")

    @property
    def longest_trained(self) -> int:
        return 11 * self.options.task_size + 3 * self.questions

    def example(self, rng: random.Random, split: str, size: int) -> Example:
        unseen, *passage = rng.choices(self.pools[split], k=size + 1)
        example = [(word, False) for sentence in passage for word in [*sentence, "."]]
        for _ in range(self.questions):
            k = rng.randint(1, size)
            other = rng.choice([unseen, *passage[:-k], *passage[size - k + 1 :]])
            source = rng.choice([passage[-k], other])  # at any size, no answer is a safe guess
            word = rng.choice([word for word in source if word != "_"])
            example += [(f"-{k}:", False), (word, False), (str(passage[-k].count(word)), True)]
        return example


class Recall(Task):
    """Assignments, one token each, then questions: which value did this name get in its n-th last one?"""

    splits = {"id": 1, "longer": 4}  # times task_size assignments
    names, values, furthest, questions = "abcdefgh", range(16), 6, 12

    def __init__(self, options: TaskOptions, dataset: str) -> None:
        self.options, self.longest = options, 4 * options.task_size + 2 * self.questions
        assignments = [f"{name}={value}" for name in self.names for value in self.values]
        questions = [f"{name}[-{n}]" for name in self.names for n in range(1, self.furthest + 1)]
        self.words = [*questions, *map(str, self.values), *assignments]

    @property
    def longest_trained(self) -> int:
        return self.options.task_size + 2 * self.questions

    def example(self, rng: random.Random, split: str, size: int) -> Example:
        example: Example = []
        history: dict[str, list[int]] = {name: [] for name in self.names}
        for name in rng.choices(self.names, k=size * self.setting(split)):
            history[name].append(rng.choice(self.values))
            example.append((f"{name}={history[name][-1]}", False))
        answerable = [(name, n) for name in self.names for n in range(1, min(self.furthest, len(history[name])) + 1)]
        for name, n in rng.sample(answerable, min(self.questions, len(answerable))):
            example += [(f"{name}[-{n}]", False), (str(history[name][-n]), True)]
        return example


class Argument(Task):
    """A call whose arguments hold nested calls, then questions: which name does its n-th argument begin with?"""

    splits = {"id": 2, "longer": 6}  # names in nested calls, per argument of the outer one
    names, smallest = "abcdefghijklmnop", 2

    def __init__(self, options: TaskOptions, dataset: str) -> None:
        self.options = options
        self.longest = self.most_tokens("longer")
        self.words = ["(", ")", ",", *self.names, *(f"#{n}" for n in range(1, options.task_size + 1))]

    @property
    def longest_trained(self) -> int:
        return self.most_tokens("id")

    def most_tokens(self, split: str) -> int:
        """A nested name takes up to three tokens, and an outer argument four with its question."""
        return self.options.task_size * (3 * self.splits[split] + 4) + 2

    def example(self, rng: random.Random, split: str, size: int) -> Example:
        # A tree, grown a node at a time. Node 0 is the outer call, and nodes 1 to `size` are its arguments.
        names = rng.choices(self.names, k=1 + size + size * self.setting(split))
        arguments: list[list[int]] = [[] for _ in names]
        for node in range(1, len(names)):
            caller = 0 if node <= size else rng.randrange(1, node)
            arguments[caller].append(node)

        def written(node: int) -> str:
            inside = " , ".join(map(written, arguments[node]))
            return f"{names[node]} ( {inside} )" if inside else names[node]

        example = [(word, False) for word in written(0).split()]
        for n in rng.sample(range(1, size + 1), size):
            example += [(f"#{n}", False), (names[n], True)]
        return example


class Needle(Task):
    """Pairs of a key and a value, hidden in filler. Then each key is asked for, in another order."""

    splits = {"id": 1, "longer": 256}  # times task_size tokens
    thinning = {"longer": 50}
    filler = list("abcdefghijklmnop")
    keys = [f"k{n}" for n in range(32)]
    values = [f"v{n}" for n in range(32)]
    words = [*filler, *keys, *values]
    most_pairs, smallest = 10, 16

    def __init__(self, options: TaskOptions, dataset: str) -> None:
        require(options.task_size >= 6, f"needle needs a task_size of 6 or more, not {options.task_size}")
        self.options, self.longest = options, self.splits["longer"] * options.task_size

    @property
    def longest_trained(self) -> int:
        return self.options.task_size

    def example(self, rng: random.Random, split: str, size: int) -> Example:
        keys = rng.sample(self.keys, min(self.most_pairs, size // 6))
        pairs = [[key, rng.choice(self.values)] for key in keys]
        asked = rng.sample(pairs, len(pairs))
        if split == "train":  # with repeats, guessing by elimination never pays, and a short example asks often
            asked = rng.choices(pairs, k=min(self.most_pairs, size // 2 - len(pairs)))
        filler = rng.choices(self.filler, k=size * self.setting(split) - 2 * len(pairs) - 2 * len(asked))
        pieces = pairs + [[word] for word in filler]
        rng.shuffle(pieces)
        example = [(word, False) for piece in pieces for word in piece]
        for key, value in asked:
            example += [(key, False), (value, True)]
        return example


def texts(dataset: str) -> tuple[str, str]:
    """A training text and a held-out one: a data set's splits, or else the manual that comes with Python."""
    if not dataset:
        from pydoc_data.topics import topics

        text = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))  # topics overlap
        return text[: len(text) * 4 // 5], text[len(text) * 4 // 5 :]
    data = open_dataset(dataset)

    def decode(tokens: Tokens) -> str:
        return data.tokenizer.decode(tokens.read(0, min(len(tokens), 2**21))).decode(errors="ignore")

    return decode(data.train), decode(data.val)


def sentences(text: str) -> list[list[str]]:
    parts = re.split(r"[.!?]\s|\n\s*\n|<\|endoftext\|>", text.lower())
    return [re.findall(r"[^\W\d_]+(?:'[^\W\d_]+)?", part) for part in parts]


TASKS: dict[str, Callable[[TaskOptions, str], Task]] = {
    "flipflop": FlipFlop,
    "selective_copy": SelectiveCopy,
    "counting": Counting,
    "word_count": WordCount,
    "recall": Recall,
    "argument": Argument,
    "needle": Needle,
}


def saved_options(config: dict[str, Any]) -> TaskOptions:
    return TaskOptions(**{option.name: config[option.name] for option in fields(TaskOptions) if option.name in config})


def open_task(config: dict[str, Any]) -> Task:
    """The task that a run's options name, whether they come from its flags or its checkpoint."""
    options = saved_options(config)
    require(options.task in TASKS, f"task must be one of {', '.join(TASKS)}, not {options.task!r}")
    return TASKS[options.task](options, config.get("dataset", ""))
