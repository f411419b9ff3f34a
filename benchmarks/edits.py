"""Time the same edits in claimcard and in other libraries, in one run, and check that the results are equal.

claimcard's time includes all of its set-up. Each other library gets an untimed warm-up, and is timed on a few edits.
"""

import argparse
import copy
from functools import partial
from statistics import mean

import torch
from limit import limit
from peers import FULL_PASS, RESUMING
from workloads import WORKLOADS, timed


@torch.no_grad()
def compare(name, edits, peer_edits, device):
    work = WORKLOADS[name]
    subject, inputs, directions = work.subject(device), work.inputs(), work.directions(edits)
    for parameter in subject.module.parameters():  # Page in the memory-mapped weights, so that loading is not timed.
        parameter.sum()
    ours, logits = timed(lambda: subject.run(inputs, work.edits(directions)))
    floors = limit(work, subject.module, inputs.to(device), edits, device)
    each = 1000 / (edits * len(inputs))
    print(f"\n{name}: {edits} edits of {len(inputs)} inputs, in ms for one edit of one input")
    print(f"  {'claimcard':34}{ours * each:8.2f}   with {subject.last_engine}")
    for routines, seconds in zip(("PyTorch's routines", "the fastest"), floors, strict=True):
        print(f"  products alone, {routines:18}{seconds * each:8.2f}   claimcard takes {ours / seconds:.2f} times that")
    answers = [subject.tokenizer.encode(answer, add_special_tokens=False)[0] for answer in subject.answers]
    for peer, prepare in (FULL_PASS | RESUMING).items() if peer_edits else ():
        try:
            run = prepare(work, copy.deepcopy(subject.module), inputs.to(device))
            # The faster methods get more edits, to average out timing noise.
            count = peer_edits * (4 if peer in RESUMING else 1)
            runs = [timed(partial(run, direction)) for direction in directions[: 1 + count].to(device)][1:]
            theirs = torch.stack([result[:, -1, answers] if answers else result for _, result in runs]).cpu()
            error = float((theirs - logits[1 : 1 + count]).abs().max())
        except Exception as failure:
            print(f"  {peer:34}    does not run it ({type(failure).__name__}: {str(failure)[:70]!r})")
            continue
        assert error < 1e-3, f"{peer} differs by {error}"
        seconds = mean(seconds for seconds, _ in runs) * edits
        print(
            f"  {peer:34}{seconds * each:8.2f}   {seconds / ours:5.1f} times claimcard; equal to {error:.0e}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", action="append", choices=WORKLOADS)
    parser.add_argument("--edits", type=int, default=256)
    parser.add_argument("--peer-edits", type=int, default=4)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    for name in arguments.work or WORKLOADS:
        compare(name, arguments.edits, arguments.peer_edits, arguments.device)
