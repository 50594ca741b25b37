import pytest

from oddflow.durations import seconds
from oddflow.settings import SettingsError


@pytest.mark.parametrize(
    ("text", "length"),
    [("90s", 90), (" 1H30m ", 5400), ("1.5 hours", 5400), ("7 Days", 604_800), ("2min", 120)],
)
def test_a_length_of_time_is_read_as_typed(text, length):
    assert seconds(text) == length


@pytest.mark.parametrize("text", ["", "24", "h", "-1h", "0s", "1,5h", "3 months", "1h 5", "99999w"])
def test_what_is_not_plain_is_refused(text):
    with pytest.raises(SettingsError):
        seconds(text)
