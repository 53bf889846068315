"""Fixed texts for checks and timings."""

PARAGRAPH = (
    "Before the railways, every town kept its own time, set by the moment when the sun stood "
    "highest in the sky. A traveller going west had to turn his watch back a few minutes at each "
    "stop, and nobody found this strange. Trains changed that, because a timetable is useless "
    "when the clocks along the line disagree. The companies began to send a single time down the "
    "telegraph wires, and within a generation most of the world had been divided into zones, each "
    "about an hour wide. Farmers complained for years that noon no longer came in the middle of "
    "the day."
)

OPENING = (
    "It is a truth universally acknowledged, that a single man in possession of a good fortune"
)
"""The first words of Jane Austen's Pride and Prejudice."""
