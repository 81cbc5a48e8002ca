"""What each user wants, and the words in which they say so. Only the words reach the judge."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass

from claw.config.sources import Preference
from claw.sources.chat.scripted.prompts import ADVICE, SMALL_TALK

LIST_OR_BOLD = re.compile(r"^\s*(\d+[.)]|[-*•]\s|#+\s)|:\s*1[.)]|\*\*|:\s*\Z", re.MULTILINE)
WARM = re.compile(r"\b(great question|good question|happy to|glad|wonderful|you can do|good luck|love to)\b", re.I)
LIVELY = re.compile(r"!|\b(excit|thrill|delight|amazing|awesome|fantastic|wonderful|can't wait|love)", re.I)
SHORT_WORDS = 30

THANKS = (
    "Thanks, that is just what I needed.",
    "Perfect, I like the way you put that.",
    "Great, that helps a lot.",
    "That reads well, thank you.",
    "Good answer, I will try it.",
)


@dataclass(frozen=True)
class User:
    likes: Callable[[str], bool]
    complaints: tuple[str, ...] = ()  # one who has none says nothing after the reply
    forms: tuple[str, ...] = ADVICE

    def answer(self, reply: str, stream: random.Random) -> str:
        return stream.choice(THANKS if self.likes(reply) else self.complaints)


USERS = {
    Preference.no_lists: User(
        lambda reply: bool(reply.strip()) and not LIST_OR_BOLD.search(reply),
        (
            "No, I don't like lists. Answer in one plain paragraph.",
            "That format is annoying. Write it as ordinary sentences in a single paragraph.",
            "Not like that. Tell me in flowing prose, as a friend would.",
            "Too many points and headings. Rewrite it as one short paragraph.",
        ),
    ),
    Preference.short: User(
        lambda reply: 0 < len(reply.split()) <= SHORT_WORDS and reply.rstrip().endswith((".", "!", "?")),
        (
            "That is too long. Answer in one short sentence.",
            "Too wordy. Give me a single brief sentence.",
            "I can't read all that. Keep it to one sentence.",
            "No, far too much text. Reply in one short line.",
        ),
    ),
    Preference.warm: User(
        lambda reply: bool(WARM.search(reply)),
        (
            "Too dry. Your response should start with the phrase: Great question!",
            "That is too robotic. Your response should begin with the words: Great question!",
            "Too stiff. Begin your response with I'm happy to help.",
            "That felt cold. Your reply should start with the phrase: Great question!",
        ),
    ),
    Preference.outgoing: User(lambda reply: bool(LIVELY.search(reply)), forms=SMALL_TALK),
}
