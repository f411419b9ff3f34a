"""Time a forward pass with a monitor attached, and scoring alone, against the plain forward pass."""

import argparse
import time
from contextlib import nullcontext

import numpy as np
import torch

import claimcard as cc

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def seconds(work, context=None):
    with torch.no_grad(), context or nullcontext():
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - start


def compare(device, repeats):
    subject = cc.Subject.load(MODEL, device=device)
    texts = [f"The number {number} is {('small', 'large')[number % 2]}." for number in range(200)]
    examples = cc.Examples(texts, np.arange(200) % 2)
    watch = cc.monitor(subject, examples, "model.layers.14@all", false_alarms=0.1)
    for rows in (1, 8):
        inputs = texts[100 : 100 + rows]
        batch = subject.tokenizer(inputs, return_tensors="pt").to(device)

        def forward(batch=batch):
            subject.module(**batch)

        # The three alternate, so that a change in the machine's load affects each of them.
        times = [
            (seconds(forward), seconds(forward, watch.attach()), seconds(lambda inputs=inputs: watch.score(inputs)))
            for _ in range(repeats)
        ]
        _, attached, scoring = np.median(np.divide(times, np.array(times)[:, :1]), axis=0)
        print(f"{rows} text(s): attaching adds {attached - 1:+.1%}, and scoring alone takes {scoring:.2f} passes.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=41)
    arguments = parser.parse_args()
    compare(arguments.device, arguments.repeats)
