// What the device knows of one running sequence. reference.py has the same in Python.

struct Slot {
  int length;                  // The number of positions in the KV cache.
  int tokens[1 + MAX_DRAFTS];  // The token at position `length`, and then the draft tokens.
  int num_drafts;              // Any tokens behind this many drafts are never accepted.
};

static_assert(sizeof(Slot) == SLOT_BYTES, "This layout must match Python's.");
