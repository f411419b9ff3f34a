"""Compare alignment search in claimcard and pyvene on one CausalGym task, by held-out log odds and by time.

Both learn a direction for every layer at the first contrasting region, with the same batches and schedule.

Usage: python benchmarks/alignment_search.py TEMPLATES [TASK]
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pyvene as pv
import torch
import transformers
from causalgym import BATCH, Gym

import claimcard as cc
from claimcard.network.operations import open_session

MODEL = "EleutherAI/pythia-70m"


def ours(gym, region):
    with open_session(gym.subject, gym.texts) as session:
        gym.read(session)
        return gym.search(session, [(site, region, gym.real) for site in gym.layers], np.random.default_rng(0))


def theirs(gym, region, model):
    directions, steps = [], len(gym.training) // BATCH
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    for layer in range(len(gym.layers)):
        rotation = pv.LowRankRotatedSpaceIntervention(embed_dim=model.config.hidden_size, low_rank_dimension=1)
        wrapped = pv.IntervenableModel({"layer": layer, "component": "block_output", "intervention": rotation}, model)
        wrapped.disable_model_gradients()
        optimiser = torch.optim.Adam(rotation.parameters(), 0.005)
        schedule = transformers.get_linear_schedule_with_warmup(optimiser, steps // 10, steps)
        for items in gym.training.reshape(steps, BATCH):
            sides = gym.rows[items].T
            base, source = (
                dict(tokenizer([gym.texts[row] for row in rows], padding=True, return_tensors="pt")) for rows in sides
            )
            places = [[gym.ends[rows, region, None].tolist()] for rows in sides[::-1]]
            logits = wrapped(base, [source], {"sources->base": tuple(places)})[1].logits
            last = logits[range(BATCH), gym.lengths[sides[0]] - 1]
            torch.nn.functional.cross_entropy(last, torch.tensor(gym.real[items, 1])).backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
        directions.append(rotation.rotate_layer.weight.detach())
    return directions


def main(templates, task="agr_sv_num_pp"):
    torch.manual_seed(0)
    gym = Gym(cc.Subject.load(MODEL, device="cpu"), json.loads(Path(templates).read_bytes())[task])
    region, model, found = gym.regions[0], cc.Subject.load(MODEL, device="cpu").module, {}
    for name, search in (("claimcard", lambda: ours(gym, region)), ("pyvene", lambda: theirs(gym, region, model))):
        start, directions = time.perf_counter(), search()
        seconds = time.perf_counter() - start
        with open_session(gym.subject, gym.texts) as session:
            odds = gym.odds(session, region, list(zip(gym.layers, directions, strict=True)))[:, 0]
        found[name] = odds.mean(), seconds
        print(f"{name:10} odds {odds.mean():.2f} (by layer {odds.round(2)}) in {seconds:.1f} s", flush=True)
    odds, seconds = np.divide(found["claimcard"], found["pyvene"])
    print(f"claimcard reaches {odds:.1%} of pyvene's odds, {1 / seconds:.1f} times faster")


if __name__ == "__main__":
    main(*sys.argv[1:])
