"""CausalGym's sentence pairs (Arora, Jurafsky and Potts 2024), drawn from its templates following its protocol."""

import random
import re
from dataclasses import dataclass

START = "<|endoftext|>"


@dataclass(frozen=True)
class Pair:
    """Each field is a tuple of (base, source). A sentence is a tuple of regions."""

    sentences: tuple
    kinds: tuple
    answers: tuple

    def mirrored(self):
        return Pair(self.sentences[::-1], self.kinds[::-1], self.answers[::-1])


class Template:
    def __init__(self, task):
        self.task, self.kinds = task, list(task["labels"])
        self.contrasting = [task["label"]] if isinstance(task["label"], str) else task["label"]
        self.regions = [part for part in re.split(r"( ?\{[^}]+\})", START + task["templates"][0]) if part]
        self.slots = [region.strip()[1:-1] if region.endswith("}") else None for region in self.regions]
        self.first = min(self.slots.index(slot) for slot in self.contrasting)

    def draw(self, rng):
        kinds = [rng.choice(self.kinds)] * 2
        while kinds[1] == kinds[0]:
            kinds[1] = rng.choice(self.kinds)
        shared, regions = {}, []
        for region, slot in zip(self.regions, self.slots, strict=True):
            words = [region] * 2 if slot is None else self._fill(slot, kinds, shared, rng)
            space = " " if slot and region.startswith(" ") else ""
            regions.append([space + word if word else "" for word in words])
        space = " " if self.task["result_prepend_space"] else ""
        answers = tuple(space + rng.choice(self.task["labels"][kind]) for kind in kinds)
        return Pair(tuple(zip(*regions, strict=True)), tuple(kinds), answers)

    def _fill(self, slot, kinds, shared, rng):
        words = self.task["variables"][slot]
        choices = [words[kind] for kind in kinds] if slot in self.contrasting else [words] * 2
        if "." in slot:
            prefix = slot.split(".")[0]
            if prefix not in shared:
                shared[prefix] = rng.randint(0, len(choices[0]) - 1)
            return [options[shared[prefix]] for options in choices]
        return [rng.choice(options) for options in choices] if slot in self.contrasting else [rng.choice(words)] * 2

    def sample(self, count, seed, avoid=()):
        """Draw batches of two pairs and their mirror images. A base that is in `avoid` is redrawn up to 20 times."""
        rng, seen, pairs = random.Random(seed), {"".join(pair.sentences[0]) for pair in avoid}, []
        while len(pairs) < count:
            batch = []
            for _ in range(2):
                for _ in range(20):
                    pair = self.draw(rng)
                    if "".join(pair.sentences[0]) not in seen:
                        break
                batch.append(pair)
            pairs += [*batch, *(pair.mirrored() for pair in batch)]
        return pairs
