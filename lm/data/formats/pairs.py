"""Sources with their targets, for an encoder-decoder."""

from lm.data.formats.answers import Answers


class Pairs(Answers):
    how_to_give = "pairs. Give --pairs SOURCES TARGETS, or a table as --data"
    # A translator has pairs to spare, and every step would pay for the length of its longest.
    share_to_spare = 0.002
