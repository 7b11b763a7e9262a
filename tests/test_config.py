import math

import numpy as np
import pytest

from trtgen.config import SETTINGS, LoadConfig, LoadSettings
from trtgen.errors import ArgumentError


def test_type_checkers_see_every_setting_with_its_type():
    declared = {name: setting.type for name, setting in SETTINGS.items()}
    assert {"device": str} | LoadSettings.__annotations__ == declared


def test_the_memory_is_bytes_or_a_share():
    for memory in (None, 0.5, np.float32(0.25), 2, 4e9, np.int64(2**40)):
        assert LoadConfig(kv_cache_memory=memory).kv_cache_memory == memory
    for memory in (0, -1, 1, 1.0, 1.5, True, math.nan, math.inf, 10**400, "1GB", [1]):
        with pytest.raises(ValueError, match="kv_cache_memory must be"):
            LoadConfig(kv_cache_memory=memory)


def test_the_number_of_draft_tokens_is_bounded_and_needs_a_proposer():
    assert LoadConfig(speculate="ngram", num_draft_tokens=15).num_draft_tokens == 15
    for count in (0, 16, 2.5, True):
        with pytest.raises(ArgumentError, match="from 1 to 15"):
            LoadConfig(speculate="ngram", num_draft_tokens=count)
    with pytest.raises(ArgumentError, match="needs speculate"):
        LoadConfig(num_draft_tokens=3)
