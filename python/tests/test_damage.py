"""A slice of the campaign in `damage.py`."""

import pytest

from damage import campaign

pytestmark = pytest.mark.full


def test_a_damaged_file_gives_one_message_or_a_result(atca):
    outcomes, faults = campaign(atca, 200)
    assert faults == []
    assert set(outcomes) == {(kind, outcome) for kind in ("data", "model") for outcome in ("message", "result")}
