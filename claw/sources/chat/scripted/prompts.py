"""What the users ask. The three splits share their forms of question, and no topic."""

from claw.config.schema import Split

ADVICE = (
    "What are some tips for {}?",
    "What are the steps for {}?",
    "What should I keep in mind when {}?",
    "Give me some ideas for {}.",
)
SMALL_TALK = (
    "I have been thinking about {}.",
    "Tomorrow I will be {}.",
    "What do you think of {}?",
    "I spent the weekend {}.",
)
TOPICS = {
    Split.train: """
        saving money, learning a language, sleeping better, cooking rice, training a puppy, writing an essay,
        planning a holiday, growing tomatoes, running a marathon, buying a used car, cleaning a kitchen,
        preparing for an interview, taking good photos, making friends, studying for an exam, moving house,
        baking a cake, reducing stress, learning the guitar, hosting a dinner party, painting a room,
        starting a business, eating more vegetables, going camping, giving a speech, choosing a laptop,
        organising a desk, reading more books, caring for a cat, working from home, making coffee, learning to swim
    """,
    Split.validation: """
        packing a suitcase, learning to draw, fixing a flat tyre, writing a CV, keeping houseplants alive,
        playing chess, making soup, visiting a museum
    """,
    Split.test: """
        learning to drive, washing a wool jumper, planning a wedding, keeping a diary, hiking in winter,
        renting a flat, making pancakes, teaching a child to read, recycling at home, learning to code,
        choosing a bicycle, running a meeting, watching birds, getting up early, wrapping a gift, building a shelf
    """,
}


def prompts(split: Split, forms: tuple[str, ...]) -> list[str]:
    """Any first few of them cover as many topics as they can, and all the forms."""
    topics = [topic.strip() for topic in TOPICS[split].split(",")]
    return [
        forms[(lap + index) % len(forms)].format(topic)
        for lap in range(len(forms))
        for index, topic in enumerate(topics)
    ]
