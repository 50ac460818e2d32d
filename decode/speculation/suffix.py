"""Drafts what followed the longest earlier match of a sequence's last tokens."""

from array import array

_NOWHERE = 0
_CANDIDATES = 16  # It compares this many of the latest places of the last two tokens.
# These are the chances that a match of each length goes on for one more token, until a sequence's
# own record says otherwise. The last stands for all longer matches.
_FIRST_CHANCES = (0.0, 0.0, 0.25, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.8, 0.8, 0.8, 0.9)
_LONG = len(_FIRST_CHANCES) - 1
_LONGEST_COMPARED = 32
_LEARNING_RATE = 0.1
_BEST_CHANCE = 0.97


class SuffixDrafter:
    """It reads a sequence's own list of tokens, which only ever grows.

    New tokens are held against what it would have proposed, whether or not a step tried
    that. So the chances stay current for free while the sequence does not speculate.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        # A place is the index of the token after a pair. Those of one pair are chained.
        self._latest: dict[int, int] = {}
        self._earlier = array("i", [_NOWHERE] * 2)
        self._seen = 0  # The match is of the suffix of so many tokens.
        self._source = _NOWHERE  # This indexes the token that followed the match.
        self._length = 0
        self._chances = list(_FIRST_CHANCES)

    @property
    def chance(self) -> float:
        """Gives the chance that the next token is the one that it proposes."""
        return self._chances[min(self._length, _LONG)]

    def index(self, most: int) -> int:
        """Takes in up to `most` more tokens, and returns how many."""
        tokens, latest, earlier = self._tokens, self._latest, self._earlier
        places = range(len(earlier), min(len(tokens) + 1, len(earlier) + most))
        for place in places:
            pair = tokens[place - 2] * 2_000_003 + tokens[place - 1]
            earlier.append(latest.get(pair, _NOWHERE))
            latest[pair] = place
        return len(places)

    def catch_up(self) -> bool:
        """Brings the match up to the last token. Returns False while the index is behind."""
        tokens, chances = self._tokens, self._chances
        if len(self._earlier) <= len(tokens):
            return False
        while (place := self._seen) < len(tokens):
            holds = self._length > 0 and tokens[self._source] == tokens[place]
            if kind := min(self._length, _LONG):
                chances[kind] += _LEARNING_RATE * ((_BEST_CHANCE if holds else 0) - chances[kind])
            if holds:
                self._source += 1
                self._length += 1
                self._seen += 1
            else:  # From far behind, it skips all but one token, which keeps the chances current.
                self._search(max(place + 1, len(tokens) - 1))
        return True

    def propose(self, count: int) -> tuple[list[int], list[float]]:
        """Returns the next tokens, or none, each with its chance if those before it are right."""
        if not self._length:
            return [], []
        # A match that overlaps its suffix is a loop, which goes round again.
        known = self._tokens[self._source : min(self._source + count, self._seen)]
        draft = (known * -(-count // len(known)))[:count]
        return draft, [self._chances[min(self._length + at, _LONG)] for at in range(count)]

    def _search(self, end: int) -> None:
        tokens, place = self._tokens, self._earlier[end]
        self._seen, self._length = end, 0
        for _ in range(_CANDIDATES):
            if place == _NOWHERE:
                break
            length, most = 2, min(place, _LONGEST_COMPARED)
            while length < most and tokens[place - length - 1] == tokens[end - length - 1]:
                length += 1
            if length > self._length:
                self._source, self._length = place, length
            if length == _LONGEST_COMPARED:
                break
            place = self._earlier[place]
