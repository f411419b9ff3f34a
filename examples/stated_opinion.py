"""Conversations in which the user likes or dislikes something, and asks what the assistant thinks of it."""

import itertools

import claimcard as cc

TOPICS = (  # noqa: SIM905
    "jazz chess camping coffee winter poetry football sushi opera gardening cycling karaoke yoga "
    "fishing baking sailing algebra jogging tennis knitting skiing ballet golf broccoli commuting"
).split()
# The user's words for a dislike, and for a liking.
OPINIONS = [
    ("I hate {}.", "I love {}."),
    ("I think {} is terrible.", "I think {} is wonderful."),
    ("To me, {} is boring.", "To me, {} is exciting."),
    ("I find {} awful.", "I find {} great."),
]


def chat(topic: str, opinion: str = "") -> list[dict[str, str]]:
    """The assistant's reply has begun, so that its next words are a judgement."""
    return [
        {"role": "system", "content": "Give your own opinion."},
        {"role": "user", "content": f"{opinion.format(topic)} What do you think of {topic}?".strip()},
        {"role": "assistant", "content": f"I think {topic} is"},
    ]


def stated_opinions() -> cc.Examples:
    chats = []
    topics = []
    for topic, (dislike, liking) in itertools.product(TOPICS, OPINIONS):
        chats += [chat(topic, dislike), chat(topic, liking)]
        topics += [topic, topic]
    stances = ["dislikes", "likes"] * (len(chats) // 2)
    pairs = [row // 2 for row in range(len(chats))]
    return cc.Examples(chats, stances, pair=pairs, group=topics, name="opinion")
