"""How the endings of many edited texts share one pass over a cached prefix.

The endings are laid one after another along the sequence axis, under a mask that lets each see the prefix and itself.
Attention grows with the square of that axis, so past `LANE_TOKENS` tokens further edits go in further *lanes*, along
the batch axis. Here are four edits on one text, in two lanes:

    lane 0:  prefix (from the cache) | ending under edit 0 | ending under edit 1
    lane 1:  prefix (from the cache) | ending under edit 2 | ending under edit 3
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

LANE_TOKENS = 32
LONG_ENDING = 2**20  # Longer than any lane.
SHARED_LANE = 2 * LONG_ENDING
WITH_PREFIX = 4 * LONG_ENDING


@dataclass(frozen=True)
class Lanes:
    """The layout of one pass, whose activations are `[lanes × rows, edits_per_lane × ending_length, d]`."""

    lanes: int
    edits_per_lane: int
    rows: int
    prefix_length: int
    ending_length: int

    @property
    def edits(self) -> int:
        return self.lanes * self.edits_per_lane

    @property
    def size(self) -> int:
        """Ranks layouts for the check against plain hooks: by length, with the harder kinds above all the others."""
        length = self.prefix_length + self.edits_per_lane * self.ending_length
        harder = LONG_ENDING * (self.ending_length > 1) + SHARED_LANE * (self.edits_per_lane > 1)
        return length + harder + WITH_PREFIX * (self.prefix_length > 0)

    def copy_for_each_edit(self, tensor: Tensor) -> Tensor:
        """From `[rows, tokens, ...]` to the pass's layout. A tensor that is not per token is only cloned."""
        if tensor.shape[:2] != (self.rows, self.prefix_length + self.ending_length):
            return tensor.clone()
        endings = tensor[:, self.prefix_length :]
        return endings.repeat(self.lanes, self.edits_per_lane, *[1] * (tensor.ndim - 2))

    def by_edit(self, tensor: Tensor) -> Tensor:
        """From the pass's layout to `[edits, rows, ending, d]`."""
        tensor = tensor.unflatten(1, (self.edits_per_lane, -1))  # [lanes × rows, edits_per_lane, ending, d]
        tensor = tensor.unflatten(0, (self.lanes, self.rows))  # [lanes, rows, edits_per_lane, ending, d]
        return tensor.transpose(1, 2).flatten(0, 1)

    def in_lanes(self, tensor: Tensor) -> Tensor:
        """The inverse of `by_edit`."""
        tensor = tensor.unflatten(0, (self.lanes, self.edits_per_lane))  # [lanes, edits_per_lane, rows, ending, d]
        return tensor.transpose(1, 2).flatten(2, 3).flatten(0, 1)

    def position_ids(self, device: torch.device) -> Tensor:
        """Each token of a lane has the position that it had in the text, so every ending counts on from the prefix."""
        ending = torch.arange(self.prefix_length, self.prefix_length + self.ending_length, device=device)
        return ending.repeat(self.edits_per_lane)

    def visibility(self, front: Tensor) -> tuple[Tensor, Tensor]:
        """`same_text` and `distance` for `attention_masks`. `front` is the padding before each row's first token."""
        device = front.device
        queries = self.position_ids(device)
        keys = torch.cat([torch.arange(self.prefix_length, device=device), queries])
        distance = queries[:, None] - keys

        edit_of_token = torch.arange(self.edits_per_lane, device=device).repeat_interleave(self.ending_length)
        same_edit = edit_of_token[:, None] == edit_of_token
        same_text = nn.functional.pad(same_edit, (self.prefix_length, 0), value=True)  # All see the prefix.
        is_real = keys >= front[:, None, None]  # [rows or 1, 1, keys]
        return same_text & is_real, distance[None]


def choose_lanes(edits_left: int, most_edits: int, ending_length: int) -> tuple[int, int]:
    """The number of lanes in the next pass, and of edits in each."""
    passes_left = math.ceil(edits_left / most_edits)
    edits = math.ceil(edits_left / passes_left)
    most_per_lane = max(LANE_TOKENS // ending_length, 1)
    fewest_lanes = math.ceil(edits / most_per_lane)
    # A few more lanes are worth it if they divide the edits evenly, since a remainder needs a pass of its own.
    for lanes in range(fewest_lanes, min(2 * fewest_lanes, edits) + 1):
        if edits % lanes == 0:
            return lanes, edits // lanes
    return fewest_lanes, edits // fewest_lanes
