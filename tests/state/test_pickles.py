"""A pickle names the module of each record, so state that a user has pickled pins those names."""

import pickle

import pytest


@pytest.mark.parametrize(
    ("module", "name", "fields"),
    [
        ("_master", "MasterState", ("inner", "master")),
        ("_master", "Masters", ("weights", "fingerprint")),
        ("_compact", "CompactState", ("inner", "corrections", "clock")),
        ("_compact", "Coded", ("codes", "scales")),
    ],
)
def test_the_records_of_released_state_load(module, name, fields):
    record = pickle.loads(f"coffload_opt.{module}\n{name}\n.".encode())
    assert record._fields == fields
