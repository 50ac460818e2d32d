"""A stand-in model. A token is a hash of every value that its block table leads to."""

# Python hashes a tuple of integers alike in every process.
VOCABULARY = 1 << 20
_SCRUBBED = 0
_LOOPING_SEED = 2


def _value(layer, token_id, before):
    return hash((layer, token_id, before))


def _sample(layers, seed, position):
    drawn = hash((*map(tuple, layers), seed, position)) % VOCABULARY
    # These answers go round a short loop, so that drafts hold, and now and then stray from it.
    return position % 2 if seed[0] == _LOOPING_SEED and drawn % 8 else drawn


def oracle(prompt_ids, seed, count, layers):
    """The answer, with no blocks and no handoff. `seed` is a request's with the choice."""
    cache, pending, output = [[] for _ in range(layers)], prompt_ids, []
    for position in range(count):
        for layer, values in enumerate(cache):
            for token_id in pending:
                values.append(_value(layer, token_id, values[-1] if values else 1))
        pending = [_sample(cache, seed, position)]
        output += pending
    return output


def checksum(data):
    return hash(tuple(data))


class Cache:
    """One worker's pool: a value for each layer and slot."""

    def __init__(self, layers, capacity):
        self._size = capacity.block_size
        self._layers = [[_SCRUBBED] * (capacity.tokens + self._size) for _ in range(layers)]
        # As on a device, a request row keeps its block table from step to step.
        self._tables = [[] for _ in range(1 + capacity.max_num_seqs)]

    def update_tables(self, model_input):
        for update in model_input.block_updates:
            table = self._tables[model_input.request_rows[update.row]]
            table[update.first : update.first + len(update.blocks)] = update.blocks

    def scrub(self, block):
        for values in self._layers:
            values[block * self._size : (block + 1) * self._size] = [_SCRUBBED] * self._size

    def write(self, layer, row, token_ids):
        values = self._layers[layer]
        slots = self._slots(self._tables[row.request_row], range(max(row.start - 1, 0), row.end))
        before = values[slots.pop(0)] if row.start else 1
        for slot, token_id in zip(slots, token_ids, strict=True):
            before = values[slot] = _value(layer, token_id, before)

    def sample(self, row, ahead):
        """Samples after so many of the row's draft tokens."""
        slots = self._slots(self._tables[row.request_row], range(row.end - row.drafted + ahead))
        layers = [[values[slot] for slot in slots] for values in self._layers]
        return _sample(layers, (row.params.seed, row.key.choice), row.samples + ahead)

    def pack(self, blocks, extent):
        slots = self._slots(blocks, extent.tokens)
        return [self._layers[layer][slot] for layer in extent.layers for slot in slots]

    def unpack(self, data, blocks, extent):
        slots = self._slots(blocks, extent.tokens)
        places = [(layer, slot) for layer in extent.layers for slot in slots]
        for (layer, slot), value in zip(places, data, strict=True):
            self._layers[layer][slot] = value

    def _slots(self, blocks, positions):
        size = self._size
        return [blocks[position // size] * size + position % size for position in positions]
